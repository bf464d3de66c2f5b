"""Makes the differentiable functions. They follow autocast, and the switches for TF32 and determinism."""

import numbadcn as nd
from numbadcn.torch.binding import composites, warps
from numbadcn.torch.binding.twins import twin

deform_conv1d = twin(nd.deform_conv1d, composites.deformed)
deform_conv2d = twin(nd.deform_conv2d, composites.deformed, stride=(1, 1), padding=(0, 0), dilation=(1, 1))
deform_conv3d = twin(nd.deform_conv3d, composites.deformed)
deform_im2col = twin(nd.deform_im2col, composites.columns)
deform_conv_transpose1d = twin(nd.deform_conv_transpose1d, composites.scattered)
deform_conv_transpose2d = twin(nd.deform_conv_transpose2d, composites.scattered)
deform_conv_transpose3d = twin(nd.deform_conv_transpose3d, composites.scattered)
sample = twin(nd.sample, composites.sampled)
sample_conv = twin(nd.sample_conv, composites.sampled)
grid_sample = twin(nd.grid_sample, warps.on_a_grid)
splat = twin(nd.splat, warps.splatted)
correlate = twin(nd.correlate, warps.correlated)
dcnv3 = twin(nd.dcnv3, composites.dcnv3)
dcnv4 = twin(nd.dcnv4, composites.dcnv4)
deform_attention = twin(nd.deform_attention, composites.attended)
deform_roi_pool = twin(nd.deform_roi_pool, composites.aligned_pool)
deform_psroi_pool = twin(nd.deform_psroi_pool, composites.sensitive_pool)
conv2d = twin(nd.conv2d, composites.plain)
conv3d = twin(nd.conv3d, composites.plain)
conv_transpose3d = twin(nd.conv_transpose3d, composites.transposed)
var_conv2d = twin(nd.var_conv2d, composites.ragged)
