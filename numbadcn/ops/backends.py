"""Chooses a backend, and tells which ones work."""

from numbadcn.core.settings import BACKENDS, get_backend, get_num_threads, one_of
from numbadcn.core.waiting import imported

PATHS = (None, "fused", "staged", "direct", "explicit", "mma", "wgmma")
PLANNING = ("cuda", "emulator")  # the backends that have paths


def chosen_backend(backend: str | None, device: int | None) -> str:
    """Return the backend that was named or set as the default, or else that of the place where the arrays are."""
    backend = get_backend() if backend is None else one_of("backend", backend, BACKENDS)
    return backend or ("cpu" if device is None else "cuda")


def check_path(path: str | None, backend: str) -> None:
    if path is not None and one_of("path", path, PATHS) and backend not in PLANNING:
        raise ValueError(f"path is {path!r} on backend {backend!r}; expected None, or backend 'cuda' or 'emulator'")


def cuda_available() -> bool:
    """Return whether there is a supported GPU, and a compiler that works for it. The first call takes a few seconds.

    Examples:
        >>> backend = "cuda" if nd.cuda_available() else "cpu"
    """
    try:
        card = imported("numbadcn.cuda.runtime.driver").gpu(0).card
        imported("numbadcn.cuda.runtime.builders").check_compiler(card.architecture)
    except RuntimeError:
        return False
    return True


def describe_backend(backend: str | None = None) -> str:
    """Return a line about `backend` and its device. By default, that is the one that host arrays would now use.

    Examples:
        >>> nd.describe_backend("reference")  # doctest: +ELLIPSIS
        'backend reference, on 1 thread(s) of the CPU (...)'
    """
    name = chosen_backend(backend, None)
    if name == "cuda":
        card = imported("numbadcn.cuda.runtime.driver").gpu(0).card
        return f"backend cuda, on a GPU of {card.architecture} with {card.multiprocessors} multiprocessors"
    threads = get_num_threads() if name == "cpu" else 1
    return f"backend {name}, on {threads} thread(s) of the CPU ({imported('numbadcn.cpu.runtime.machine').PROCESSOR})"
