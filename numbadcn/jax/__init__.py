"""numbadcn for JAX: each operation on dense arrays, under `jit`, `grad` and `vmap`, on the CPU and on a GPU."""

import numbadcn as _nd
from numbadcn.jax import _twins

avg_pool2d = _twins.twin(_nd.avg_pool2d)
col2im3d = _twins.twin(_nd.col2im3d)
conv2d = _twins.twin(_nd.conv2d)
conv3d = _twins.twin(_nd.conv3d)
conv_transpose3d = _twins.twin(_nd.conv_transpose3d)
correlate = _twins.twin(_nd.correlate)
dcnv3 = _twins.twin(_nd.dcnv3)
dcnv4 = _twins.twin(_nd.dcnv4)
deform_attention = _twins.twin(_nd.deform_attention)
deform_col2im = _twins.twin(_nd.deform_col2im)
deform_conv1d = _twins.twin(_nd.deform_conv1d)
deform_conv2d = _twins.twin(_nd.deform_conv2d)
deform_conv3d = _twins.twin(_nd.deform_conv3d)
deform_conv_transpose1d = _twins.twin(_nd.deform_conv_transpose1d)
deform_conv_transpose2d = _twins.twin(_nd.deform_conv_transpose2d)
deform_conv_transpose3d = _twins.twin(_nd.deform_conv_transpose3d)
deform_im2col = _twins.twin(_nd.deform_im2col)
deform_psroi_pool = _twins.twin(_nd.deform_psroi_pool)
deform_roi_pool = _twins.twin(_nd.deform_roi_pool)
grid_sample = _twins.twin(_nd.grid_sample)
im2col3d = _twins.twin(_nd.im2col3d)
max_pool2d = _twins.twin(_nd.max_pool2d)
raster = _twins.twin(_nd.raster)
sample = _twins.twin(_nd.sample)
sample_conv = _twins.twin(_nd.sample_conv)
splat = _twins.twin(_nd.splat)

__all__ = [name for name in dir() if not name.startswith("_")]
__getattr__ = _twins.declared_twin
