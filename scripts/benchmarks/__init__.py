"""The suites of `benchmark.py`. Each has `sections()`, which yields (name, Markdown)."""
