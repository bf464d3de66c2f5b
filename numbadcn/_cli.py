"""The `numbadcn` command."""

import argparse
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
    demo.add_argument("image", nargs="?", type=Path, metavar="IMAGE", help="default: matplotlib's sample photograph")
    demo.add_argument("-o", "--output", type=Path, default="numbadcn-demo.png", help="default: %(default)s")
    demo.add_argument("--backend", choices=BACKENDS[1:], help="default: cuda if there is a GPU, else cpu")
    options = parser.parse_args(arguments)

    from numbadcn import _demo

    try:
        _demo.run(options.image, options.output, options.backend)
    except (OSError, ValueError, RuntimeError) as error:
        print(f"numbadcn: {error}", file=sys.stderr)
        return 1
    return 0
