"""The `numbadcn` command."""

import argparse
import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path

import numbadcn
from numbadcn._settings import BACKENDS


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
        command.add_argument("--backend", choices=BACKENDS[1:], help="default: cuda if there is a GPU, else cpu")
    options = vars(parser.parse_args(arguments))

    module = importlib.import_module(f"numbadcn._cli.{options.pop('command')}")
    has_gpu = not options["backend"] and numbadcn.cuda_available() and importlib.util.find_spec("cupy")
    options["backend"] = options["backend"] or ("cuda" if has_gpu else "cpu")
    try:
        module.run(**options)
    except (OSError, ValueError, RuntimeError) as error:
        print(f"numbadcn: {error}", file=sys.stderr)
        return 1
    return 0
