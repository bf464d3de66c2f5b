"""Measures numbadcn beside its peers and rewrites the tables of docs/benchmarks.md.

python scripts/benchmark.py gpu cpu
"""

import argparse
import importlib
import multiprocessing
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TOPICS = "", "training_", "random_", "rules_", "parameters_", "attention_", "warps_", "plain_", "layers_"
SUITES = [
    *(f"{topic}{place}" for topic in TOPICS for place in ("gpu", "cpu")),
    *(
        "unedited_gpu",
        "networks_gpu",
        "sm_75_gpu",
        "detectors_gpu",
        "floor_gpu",
        "family_gpu",
        "mechanisms_gpu",
        "jobs_gpu",
    ),
    *("centernet_gpu", "centernet_compiled_gpu", "centernet_cpu", "classifiers_cpu"),
    *("threads_cpu", "mechanisms_cpu", "jax_layers", "stand_ins", "plumbing", "start"),
]


def run(suite: str, page: Path) -> None:
    sys.path.insert(0, str(ROOT))
    for name, text in importlib.import_module(f"benchmarks.{suite}").sections():
        print(f"\n{name}\n{text}", flush=True)
        before, opening, rest = page.read_text("utf-8").partition(f"<!-- {name} -->\n")
        page.write_text(f"{before}{opening}{text}\n{rest[rest.index('<!-- end -->') :]}", "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="+", choices=SUITES)
    parser.add_argument("--page", type=Path, default=ROOT / "docs" / "benchmarks.md", help="the page to rewrite")
    options = parser.parse_args()
    # A suite sets threads and PyTorch's switches, and its profiler slows later launches. So each has a new process.
    for suite in options.suites:
        process = multiprocessing.get_context("spawn").Process(target=run, args=(suite, options.page))
        process.start()
        process.join()
        if process.exitcode:
            raise SystemExit(f"{suite} failed")


if __name__ == "__main__":
    main()
