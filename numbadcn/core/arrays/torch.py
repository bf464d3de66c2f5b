"""Adapts PyTorch tensors, on the host or on a GPU."""

import ctypes
import functools
import mmap
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from types import SimpleNamespace

import numpy as np
import torch

from numbadcn.core.arrays.base import INTEGER, GpuLibrary, Library, Native
from numbadcn.core.specs import Spec, numpy_dtype

_FRESH_BYTES = 32 * 2**20  # glibc keeps smaller blocks for reuse, and maps larger ones anew
_PLAIN, _STRIDED = {torch.Tensor, torch.nn.Parameter}, torch.strided


@functools.cache
def dtype_name(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    return INTEGER if name.startswith(("int", "uint", "bool")) else name


def _spec(shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype, device: int | None, aligned: bool) -> Spec:
    return Spec(tuple(shape), strides, dtype_name(dtype), device, aligned)


def _ask_for_huge_pages(address: int, nbytes: int) -> None:
    """Ask Linux for huge pages, as NumPy does. Faults of small pages can take half of a convolution's time."""
    if nbytes >= _FRESH_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -address % mmap.PAGESIZE
        pages = ctypes.c_void_p(address + skipped), ctypes.c_size_t(nbytes - skipped)
        ctypes.CDLL(None).madvise(*pages, mmap.MADV_HUGEPAGE)


class TorchLibrary(GpuLibrary):
    def describe(self, name: str, array: Native) -> Spec:
        on_gpu = array.is_cuda
        if array.layout is not torch.strided or not (on_gpu or array.is_cpu):
            raise TypeError(f"{name} is a {array.layout} tensor on {array.device}; expected a dense one on cpu or cuda")
        if array.is_neg():
            raise ValueError(f"{name} is lazily negated; expected {name}.resolve_neg()")
        device = array.get_device() if on_gpu else None
        return _spec(array.shape, array.stride(), array.dtype, device, not array.data_ptr() % 16)

    def quick_key(self, arrays: Collection[Native]) -> Hashable | None:
        key: list[object] = []
        for each in arrays:
            if type(each) not in _PLAIN or each.layout is not _STRIDED or each.is_neg():
                return None
            key += each.shape, each.stride(), each.dtype, each.device, each.data_ptr() % 16
        return tuple(key)

    def outline(self, name: str, array: Native) -> Spec:
        if not torch._C._functorch.is_functorch_wrapped_tensor(array):
            return self.describe(name, array)
        return _spec(array.shape, array.stride(), array.dtype, array.get_device() if array.is_cuda else None, True)

    def cast(self, array: Native, dtype: str) -> Native:
        return array.to(getattr(torch, dtype))

    def to_numpy(self, array: Native) -> np.ndarray:
        if array.dtype == torch.bfloat16:
            return array.detach().view(torch.int16).numpy(force=True).view(numpy_dtype("bfloat16"))
        return array.numpy(force=True)

    def borrow(self, array: Native) -> np.ndarray:
        """Return a NumPy view of a tensor. `Tensor.numpy` would stop the tensor from ever being resized."""
        if array.is_cuda or not array.numel():
            return self.to_numpy(array if array.is_cuda else torch.empty(array.shape, dtype=array.dtype))
        size, name = array.itemsize, str(array.dtype).removeprefix("torch.")
        layout = {"shape": array.shape, "strides": tuple([size * step for step in array.stride()]), "version": 3}
        interface = layout | {"typestr": f"=i{size}", "data": (array.data_ptr(), False)}
        return np.asarray(SimpleNamespace(owner=array, __array_interface__=interface)).view(numpy_dtype(name))

    def new_on_host(self, spec: Spec) -> Native:
        tensor = torch.empty_strided(spec.shape, spec.strides, dtype=getattr(torch, spec.dtype), device="cpu")
        _ask_for_huge_pages(tensor.data_ptr(), tensor.nbytes)
        return tensor

    def is_tracked(self, array: Native) -> bool:
        return array.requires_grad and torch.is_grad_enabled()

    def from_numpy(self, array: np.ndarray, device: int | None) -> Native:
        if not array.flags.writeable or min(array.strides, default=0) < 0:  # a tensor can be neither
            array = array.copy(order="K")
        tensor = torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))
        return tensor if device is None else tensor.cuda(device)

    def compute(self, function: Callable[..., Native], *arrays: Native) -> Native:
        return function(torch, *arrays)

    def full(self, like: Native, shape: tuple[int, ...], value: float) -> Native:
        return like.new_full(shape, value)

    def number(self, like: Native, value: float, dtype: str) -> Native:
        return like.new_full((), value, dtype=getattr(torch, dtype))

    def contiguous(self, array: Native) -> Native:
        return array.contiguous()

    def adopted(self, other: Library, array: Native, like: Native) -> Native:
        return super().adopted(other, array, like).detach()

    def split(self, array: Native, lengths: Sequence[int]) -> Iterator[Native]:
        """Split in one step of autograd's, since the gradient of each slice would be as large as the whole array."""
        return iter(array.split(lengths)) if lengths and self.is_tracked(array) else super().split(array, lengths)

    def to_host(self, array: Native) -> Native:
        return array.cpu()

    def assign(self, target: Native, source: Native, like: Native) -> None:
        with torch.inference_mode():  # outside autograd, whichever mode made the target
            target.copy_(source)

    def current_device(self) -> int:
        if not torch.cuda.is_available():
            raise RuntimeError("backend 'cuda' on tensors needs a CUDA build of PyTorch; this one has no GPU")
        return torch.cuda.current_device()

    address = host_address = staticmethod(torch.Tensor.data_ptr)

    def stream(self, array: Native, device: int) -> int:
        # What PyTorch's own compiler calls: `torch.cuda.current_stream` costs as much as a launch.
        return torch._C._cuda_getCurrentRawStream(device)

    def empty(self, like: Native, spec: Spec) -> Native:
        if like.dtype is getattr(torch, spec.dtype):  # naming the type takes longer than this test
            return like.new_empty_strided(spec.shape, spec.strides)
        return like.new_empty_strided(spec.shape, spec.strides, dtype=getattr(torch, spec.dtype))

    def scratch(self, like: Native, nbytes: int) -> tuple[int, object]:
        scratch = like.new_empty_strided((nbytes // like.itemsize,), (1,))  # the cheapest way to ask
        return scratch.data_ptr(), scratch
