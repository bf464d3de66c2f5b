"""Has what takes the place of PyTorch's `grid_sample`, and of the correlation block of torchvision's RAFT."""

import sys

import torch
from torch import Tensor, nn
from torch.nn import functional

from numbadcn.torch import functions
from numbadcn.torch.binding.devices import missing_kernels
from numbadcn.torch.binding.routing import without_autocast
from numbadcn.torch.conversion.recognition import is_unpatched

_MODES, _PADDINGS = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")  # as PyTorch numbers them
_RAFT = "torchvision.models.optical_flow.raft"


def _is_left_to_pytorch(input: Tensor, grid: Tensor) -> bool:
    is_real = all(isinstance(each, Tensor) and each.is_floating_point() for each in (input, grid))
    return not is_real or bool(missing_kernels(input)) or torch.onnx.is_in_onnx_export()


def _on_our_kernels(input: Tensor, grid: Tensor, mode: str, padding_mode: str, align_corners: bool | None) -> Tensor:
    """Sample as PyTorch would, which under autocast is in the wider of the two types, or on the CPU in float32."""
    if not (torch.amp.is_autocast_available(input.device.type) and torch.is_autocast_enabled(input.device.type)):
        return functions.grid_sample(input, grid, mode, padding_mode, align_corners)
    kind = torch.promote_types(input.dtype, torch.float32 if input.is_cpu else grid.dtype)
    with without_autocast(input):
        return functions.grid_sample(input.to(kind), grid, mode, padding_mode, align_corners)


def grid_sample(
    input: Tensor, grid: Tensor, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool | None = None
) -> Tensor:
    """Run a call of `torch.nn.functional.grid_sample` on our kernels, wherever they can take it."""
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only this test)
        if not _is_left_to_pytorch(input, grid):
            return _on_our_kernels(input, grid, mode, padding_mode, align_corners)
    return functional.grid_sample(input, grid, mode, padding_mode, align_corners)


def grid_sampler(input: Tensor, grid: Tensor, mode: int, padding_mode: int, align_corners: bool) -> Tensor:
    """Do the same for `torch.grid_sampler`, which that function ends in."""
    if _is_left_to_pytorch(input, grid):
        return torch.grid_sampler(input, grid, mode, padding_mode, align_corners)
    return _on_our_kernels(input, grid, _MODES[mode], _PADDINGS[padding_mode], align_corners)


class CorrBlock(nn.Module):
    """This replaces the block of torchvision's RAFT, and holds no volume of all pairs.

    To pool a volume is to correlate with a pooled map.
    So `corr_pyramid` has the first map, then the second at each level.
    """

    num_levels: int
    radius: int
    corr_pyramid: list[Tensor]

    def build_pyramid(self, fmap1: Tensor, fmap2: Tensor) -> None:
        if fmap1.shape != fmap2.shape:
            raise ValueError(f"fmap2 has shape {fmap2.shape}; expected {fmap1.shape}, as fmap1 has")
        pyramid = [fmap1 * fmap1.shape[1] ** -0.5, fmap2.contiguous(memory_format=torch.channels_last)]
        for _ in range(self.num_levels - 1):
            pyramid.append(functional.avg_pool2d(pyramid[-1], 2))
        self.corr_pyramid = pyramid

    def index_pyramid(self, centroids_coords: Tensor) -> Tensor:
        """Return the costs around (N, 2, H, W) points, given as (x, y). In RAFT's windows x is the slow axis."""
        points, side = centroids_coords.flip(1).permute(0, 2, 3, 1)[:, None, None], 2 * self.radius + 1
        windows = []
        for level, features in enumerate(self.corr_pyramid[1:]):
            costs = functions.correlate(self.corr_pyramid[0], features, points / 2**level, self.radius)
            windows.append(costs.unflatten(2, [side, side]).transpose(2, 3))
        stacked = torch.cat(windows, 1).flatten(1, 3)
        return stacked.to(torch.promote_types(stacked.dtype, points.dtype))


def is_rafts_block(layer: nn.Module) -> bool:
    """Return whether a layer is torchvision's own block, with nothing patched."""
    names, module = ("build_pyramid", "index_pyramid", "_compute_corr_volume"), sys.modules.get(_RAFT)
    return (
        module is not None
        and type(layer) is module.CorrBlock
        and all(
            is_unpatched(getattr(module.CorrBlock, name, None), _RAFT) and name not in vars(layer) for name in names
        )
    )
