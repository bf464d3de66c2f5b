"""Knows the versions of the packages that build GPU kernels, and the command that mends them."""

import contextlib
import functools
import importlib.metadata
import os
from pathlib import Path

from numbadcn.core.sources import PACKAGE, source_digest

# As in setup.cfg's extras, for a user who has no checkout at hand. The linker refuses PTX from a newer compiler,
# and numba-cuda would keep any old one, so the last takes it from the same toolkit as the compiler.
REQUIREMENTS = (
    "numba-cuda[cu{0}]>=0.30.4,<0.31",
    "cuda-core[minimal-sysctk{0}]>=1.3.1,<2",
    "cuda-toolkit[nvjitlink]=={0}.*",
)
_COMPILERS = (
    "numba", "llvmlite", "numba-cuda", "cuda-core", "cuda-bindings",
    "nvidia-nvvm", "nvidia-nvjitlink", "nvidia-cuda-nvcc-cu12", "nvidia-nvjitlink-cu12",
)  # fmt: skip


def versions(packages: tuple[str, ...] = _COMPILERS) -> dict[str, str]:
    """Return the version of each of the `packages` that is installed."""
    found = {}
    for package in packages:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


@functools.cache
def fingerprint() -> str:
    """Return a key that changes with the GPU kernels' sources and with the version of anything that compiles them."""
    files = Path(__file__).with_name("compiler.py"), *PACKAGE.glob("cuda/kernels/**/*.py")
    return repr((source_digest(files), os.environ.get("CUDA_HOME", ""), versions()))


def mending_command() -> str:
    """Return the pip command that installs a working compiler for the environment's major version of CUDA."""
    major = 12 if versions().get("cuda-bindings", "").startswith("12.") else 13
    return "pip install " + " ".join(f'"{each.format(major)}"' for each in REQUIREMENTS)


def unfit(cause: str) -> RuntimeError:
    return RuntimeError(
        f"backend 'cuda' cannot build kernels with the installed packages ({cause:.300}). To mend them, run\n"
        f"    {mending_command()}\nand restart Python. numbadcn's cuda13 and cuda12 extras do the same."
    )
