"""The sampling core: where taps lie, and which pixels a point reads with what weights. No backend has its own copy.

| Module | Holds |
|---|---|
| `rules` | The interpolation and the border, as NumPy functions. Start here |
| `corners` | What follows from a rule: a sample's corners, their weights and their slopes |
| `taps` | The record of where an operation's taps lie |
| `graph`, `tracing`, `derivatives` | A NumPy function as an expression graph; how one is traced; its derivative |
| `source` | A graph as Python for Numba, or as JavaScript |
"""
