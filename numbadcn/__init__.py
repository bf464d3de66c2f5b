"""Deformable, variable-size and 3D convolution, as GPU and CPU kernels written in Python with Numba.

The names in `__all__`, here and in the subpackages that load on first use, are the public interface.
"""

import importlib
from types import ModuleType

from numbadcn import migrations
from numbadcn.core.ragged import Ragged
from numbadcn.core.regions import Region, Regions
from numbadcn.core.settings import get_backend, get_num_threads, set_backend, set_num_threads, use_backend
from numbadcn.ops.attention import deform_attention, deform_attention_backward
from numbadcn.ops.backends import cuda_available, describe_backend
from numbadcn.ops.deform import (
    deform_col2im,
    deform_conv1d,
    deform_conv1d_backward,
    deform_conv2d,
    deform_conv2d_backward,
    deform_conv3d,
    deform_conv3d_backward,
    deform_im2col,
    deform_im2col_backward,
)
from numbadcn.ops.explaining import explain
from numbadcn.ops.gradients import Gradients
from numbadcn.ops.grid import (
    col2im3d,
    conv2d,
    conv2d_backward,
    conv3d,
    conv3d_backward,
    conv_transpose3d,
    conv_transpose3d_backward,
    im2col3d,
)
from numbadcn.ops.mixing import dcnv3, dcnv3_backward, dcnv4, dcnv4_backward
from numbadcn.ops.points import sample, sample_backward, sample_conv, sample_conv_backward, window_points
from numbadcn.ops.pool import avg_pool2d, max_pool2d
from numbadcn.ops.prepared import Route
from numbadcn.ops.ragged import var_conv2d, var_conv2d_backward, var_im2col
from numbadcn.ops.raster import im2col3d_regions, raster
from numbadcn.ops.roi import deform_psroi_pool, deform_psroi_pool_backward, deform_roi_pool, deform_roi_pool_backward
from numbadcn.ops.transposed import (
    deform_conv_transpose1d,
    deform_conv_transpose1d_backward,
    deform_conv_transpose2d,
    deform_conv_transpose2d_backward,
    deform_conv_transpose3d,
    deform_conv_transpose3d_backward,
)
from numbadcn.ops.warping import correlate, correlate_backward, grid_sample, grid_sample_backward, splat, splat_backward
from numbadcn.sampling.rules import border, interpolation
from numbadcn.sampling.traced import Border, Interpolation

__version__ = "0.3.0"

__all__ = [
    "Border",
    "Gradients",
    "Interpolation",
    "Ragged",
    "Region",
    "Regions",
    "Route",
    "avg_pool2d",
    "border",
    "col2im3d",
    "conv2d",
    "conv2d_backward",
    "conv3d",
    "conv3d_backward",
    "conv_transpose3d",
    "conv_transpose3d_backward",
    "correlate",
    "correlate_backward",
    "cuda_available",
    "dcnv3",
    "dcnv3_backward",
    "dcnv4",
    "dcnv4_backward",
    "deform_attention",
    "deform_attention_backward",
    "deform_col2im",
    "deform_conv1d",
    "deform_conv1d_backward",
    "deform_conv2d",
    "deform_conv2d_backward",
    "deform_conv3d",
    "deform_conv3d_backward",
    "deform_conv_transpose1d",
    "deform_conv_transpose1d_backward",
    "deform_conv_transpose2d",
    "deform_conv_transpose2d_backward",
    "deform_conv_transpose3d",
    "deform_conv_transpose3d_backward",
    "deform_im2col",
    "deform_im2col_backward",
    "deform_psroi_pool",
    "deform_psroi_pool_backward",
    "deform_roi_pool",
    "deform_roi_pool_backward",
    "describe_backend",
    "explain",
    "get_backend",
    "get_num_threads",
    "grid_sample",
    "grid_sample_backward",
    "im2col3d",
    "im2col3d_regions",
    "interpolation",
    "max_pool2d",
    "raster",
    "sample",
    "sample_backward",
    "sample_conv",
    "sample_conv_backward",
    "set_backend",
    "set_num_threads",
    "splat",
    "splat_backward",
    "use_backend",
    "var_conv2d",
    "var_conv2d_backward",
    "var_im2col",
    "window_points",
]

migrations.add_old_modules(__name__)


def __getattr__(name: str) -> ModuleType:
    """Load a public subpackage on its first use."""
    if name in ("compat", "formats", "jax", "layers", "models", "torch", "viz"):
        return importlib.import_module(f"numbadcn.{name}")
    raise AttributeError(f"module 'numbadcn' has no attribute {name!r}")
