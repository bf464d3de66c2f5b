"""numbadcn for PyTorch: differentiable functions and modules, and drop-ins for torchvision's."""

from numbadcn import migrations
from numbadcn.ops.declaration import DECLARED
from numbadcn.torch.binding.twins import ArgumentError, declared_twin
from numbadcn.torch.conversion.convert import convert
from numbadcn.torch.conversion.deforming import make_deformable
from numbadcn.torch.conversion.rebinding import _new_converted
from numbadcn.torch.functions import (
    conv2d,
    conv3d,
    conv_transpose3d,
    correlate,
    dcnv3,
    dcnv4,
    deform_attention,
    deform_conv1d,
    deform_conv2d,
    deform_conv3d,
    deform_conv_transpose1d,
    deform_conv_transpose2d,
    deform_conv_transpose3d,
    deform_im2col,
    deform_psroi_pool,
    deform_roi_pool,
    grid_sample,
    sample,
    sample_conv,
    splat,
    var_conv2d,
)
from numbadcn.torch.modules.attention import MSDeformAttn
from numbadcn.torch.modules.convolutions import (
    Conv3d,
    ConvTranspose3d,
    DeformConv1d,
    DeformConv2d,
    DeformConv3d,
    VarConv2d,
)
from numbadcn.torch.modules.interpolating import with_settings_of
from numbadcn.torch.modules.mixers import DCNv3, DCNv4
from numbadcn.torch.modules.pooling import (
    DCNPooling,
    DCNv2Pooling,
    DeformRoIPool,
    DeformRoIPoolPack,
    ModulatedDeformRoIPoolPack,
)
from numbadcn.torch.modules.self_predicting import DCN, DCN1d, DCN3d, _adopt_offset_keys
from numbadcn.torch.modules.transposed import (
    DeformConvTranspose1d,
    DeformConvTranspose2d,
    DeformConvTranspose3d,
)
from numbadcn.torch.points import (
    affine_points,
    flow_points,
    rotate_points,
    snake_points,
    sphere_points,
    window_points,
)

__all__ = [
    "DCN",
    "ArgumentError",
    "Conv3d",
    "ConvTranspose3d",
    "DCN1d",
    "DCN3d",
    "DCNPooling",
    "DCNv2Pooling",
    "DCNv3",
    "DCNv4",
    "DeformConv1d",
    "DeformConv2d",
    "DeformConv3d",
    "DeformConvTranspose1d",
    "DeformConvTranspose2d",
    "DeformConvTranspose3d",
    "DeformRoIPool",
    "DeformRoIPoolPack",
    "MSDeformAttn",
    "ModulatedDeformRoIPoolPack",
    "VarConv2d",
    "affine_points",
    "conv2d",
    "conv3d",
    "conv_transpose3d",
    "convert",
    "correlate",
    "dcnv3",
    "dcnv4",
    "deform_attention",
    "deform_conv1d",
    "deform_conv2d",
    "deform_conv3d",
    "deform_conv_transpose1d",
    "deform_conv_transpose2d",
    "deform_conv_transpose3d",
    "deform_im2col",
    "deform_psroi_pool",
    "deform_roi_pool",
    "flow_points",
    "grid_sample",
    "make_deformable",
    "rotate_points",
    "sample",
    "sample_conv",
    "snake_points",
    "sphere_points",
    "splat",
    "var_conv2d",
    "window_points",
    "with_settings_of",
]

# Pickles name a class or a hook by its module, and must outlive the private ones.
for _named in (_adopt_offset_keys, _new_converted, *map(globals().get, __all__)):
    _named.__module__ = __name__

__getattr__ = declared_twin
for _declaration in DECLARED.values():  # an exported program may name any operator, so all are registered now
    if _declaration.has_gradients:
        declared_twin(_declaration.name)

migrations.add_old_modules(__name__)
