"""`numbadcn doctor` says what is installed, which backends work, and what would mend the rest."""

import importlib.util
import platform
from collections.abc import Callable
from pathlib import Path

import numpy as np

import numbadcn as nd
from numbadcn.core.kernel_cache import cache_directory, check_writable
from numbadcn.core.waiting import imported
from numbadcn.cuda.runtime import builders, toolchain

_OTHERS = "numpy", "scipy", "torch", "torchvision", "onnx", "cupy", "cupy-cuda12x", "cupy-cuda13x"


def _try_backend(backend: str) -> None:
    """Check a backend on offsets of half a pixel down, where every sample is the mean of two rows."""
    image = np.arange(8 * 6 * 5, dtype=np.float32).reshape(1, 8, 6, 5)
    offset = np.broadcast_to(np.array([0.5, 0], np.float32)[:, None, None], (1, 2, 6, 5))
    found = nd.deform_conv2d(image, offset, np.ones((8, 8, 1, 1), np.float32), backend=backend)
    if not np.allclose(found[0, 0, :-1], (image[0, :, :-1] + image[0, :, 1:]).sum(axis=0) / 2):
        raise RuntimeError("it gave a wrong result, which is a fault of numbadcn's: please report it")


def _reference() -> str:
    _try_backend("reference")
    return "works"


def _cpu() -> str:
    _try_backend("cpu")
    return f"works, on {nd.get_num_threads()} thread(s) of {imported('numbadcn.cpu.runtime.machine').PROCESSOR}"


def _compiler() -> str:
    if importlib.util.find_spec("numba_cuda") is None:
        return "is not installed. For an NVIDIA GPU: pip install '.[cuda13]' (cuda12 for drivers before 580)"
    builders.check_compiler("sm_80")
    return "works"


def _cuda() -> str:
    try:
        card = imported("numbadcn.cuda.runtime.driver").gpu(0).card
    except RuntimeError as error:
        return f"is not available: {error}"
    _try_backend("cuda")
    return f"works, on {card.architecture} with {card.multiprocessors} multiprocessors"


def _cache() -> str:
    try:
        for backend in ("cpu", "cuda"):
            check_writable(backend)
    except OSError as error:
        raise RuntimeError(f"{error}, so each process compiles anew. Set NUMBADCN_CACHE_DIR") from None
    folders = dict.fromkeys(map(cache_directory, ("cpu", "cuda")))
    return "; ".join(f"{len(list(folder.glob('*.bin')))} kernels in {folder}" for folder in folders)


def run() -> int:
    """Print the report and return the exit status, which is 1 if something that is installed does not work."""
    print(f"numbadcn {nd.__version__} in {Path(nd.__file__).parent}")
    print(f"Python {platform.python_version()} on {platform.platform()}")
    print(
        ", ".join(f"{name} {version}" for name, version in (toolchain.versions(_OTHERS) | toolchain.versions()).items())
    )
    checks: dict[str, Callable[[], str]] = {
        "reference": _reference,
        "cpu": _cpu,
        "GPU compiler": _compiler,
        "cuda": _cuda,
        "cache": _cache,
    }
    status = 0
    for name, check in checks.items():
        try:
            verdict = check()
        except Exception as error:
            verdict, status = f"FAILS: {error}", 1
        print(f"{name + ':':14}{verdict}", flush=True)
    return status
