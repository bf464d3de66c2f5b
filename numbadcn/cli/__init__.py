"""Parses the arguments of the `numbadcn` command, and runs the module that has the subcommand's name."""

import argparse
import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path

import numbadcn
from numbadcn.cli.compile import CARDS
from numbadcn.core.specs import ITEM_BYTES


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="numbadcn", description="Deformable convolution with Numba.")
    parser.add_argument("--version", action="version", version=f"numbadcn {numbadcn.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "run edge filters over a photograph, plainly and through a swirl, and save a figure"
    demo = commands.add_parser("demo", help=summary, description=summary)
    demo.add_argument("path", nargs="?", type=Path, metavar="IMAGE", help="default: matplotlib's sample photograph")
    demo.add_argument("-o", "--output", type=Path, default="numbadcn-demo.png", help="default: %(default)s")
    summary = "print the classes that Inception-v4 finds most likely for a photograph"
    classify = commands.add_parser("classify", help=summary, description=summary)
    classify.add_argument("path", type=Path, metavar="IMAGE")
    classify.add_argument("--weights", type=Path, required=True, metavar="FILE", help=".safetensors, .wts or .npz")
    classify.add_argument("--labels", type=Path, metavar="FILE", help="a text file with one class name a line")
    classify.add_argument("--top", type=int, default=5, metavar="N", help="default: %(default)s")
    classify.add_argument("--count-include-pad", action="store_true", help="average as tensorrtx does")
    for command in (demo, classify):
        command.add_argument(
            "--backend", choices=("cpu", "cuda", "reference"), help="default: cuda if there is a GPU, else cpu"
        )
    summary = "print the time of each layer of an ONNX file, and of the whole, on random input"
    bench = commands.add_parser("bench", help=summary, description=summary)
    bench.add_argument("path", type=Path, metavar="MODEL.onnx")
    bench.add_argument("--batch", type=int, default=1, metavar="N", help="default: %(default)s")
    bench.add_argument(
        "--size", type=int, nargs="+", default=[], metavar="SIDE", help="those that the file leaves open"
    )
    bench.add_argument("--dtype", choices=ITEM_BYTES, default="float32", help="default: %(default)s")
    bench.add_argument("--backend", choices=("cpu", "cuda"), help="default: cuda if there is a GPU, else cpu")
    summary = "say what is installed, which backends work, and what would mend the rest"
    commands.add_parser("doctor", help=summary, description=summary)
    summary = "fill the kernel cache ahead of use: with the CPU's kernels, or with a GPU's for the usual 3x3 layers"
    ahead = commands.add_parser("compile", help=summary, description=summary)
    ahead.add_argument("--gpu", nargs="+", default=[], choices=CARDS, metavar="ARCHITECTURE", help=", ".join(CARDS))
    ahead.add_argument("--dtype", nargs="+", choices=ITEM_BYTES, help="default: float32, and on a GPU float16 too")
    summary = "run a Python script with numbadcn standing in for the deformable extensions that are missing"
    run = commands.add_parser("run", help=summary, description=summary)
    run.add_argument("-m", dest="module", action="store_true", help="SCRIPT is a module's name, as for python -m")
    run.add_argument(
        "--force", action="append", default=[], metavar="NAME", help="hide this module though it is installed"
    )
    run.add_argument("script", metavar="SCRIPT")
    run.add_argument("arguments", nargs=argparse.REMAINDER, metavar="...", help="the script's own")
    options = vars(parser.parse_args(arguments))

    module = importlib.import_module(f"numbadcn.cli.{options.pop('command')}")
    if "script" in options:  # its errors keep their tracebacks
        return module.run(**options) or 0
    if options.get("backend", "") is None:
        options["backend"] = "cuda" if numbadcn.cuda_available() and importlib.util.find_spec("cupy") else "cpu"
    try:
        return module.run(**options) or 0
    except (OSError, ValueError, RuntimeError) as error:
        print(f"numbadcn: {error}", file=sys.stderr)
        return 1
