"""numbadcn for PyTorch: differentiable functions and modules, and drop-ins for torchvision's."""

from numbadcn.torch._convert import convert, make_deformable
from numbadcn.torch._dcn import DCN, _adopt_offset_keys
from numbadcn.torch._functions import (
    conv2d,
    conv3d,
    conv_transpose3d,
    dcnv3,
    dcnv4,
    deform_conv2d,
    deform_conv3d,
    var_conv2d,
)
from numbadcn.torch._mixers import DCNv3, DCNv4
from numbadcn.torch._modules import Conv3d, ConvTranspose3d, DeformConv2d, DeformConv3d, VarConv2d

__all__ = [
    "DCN",
    "Conv3d",
    "ConvTranspose3d",
    "DCNv3",
    "DCNv4",
    "DeformConv2d",
    "DeformConv3d",
    "VarConv2d",
    "conv2d",
    "conv3d",
    "conv_transpose3d",
    "convert",
    "dcnv3",
    "dcnv4",
    "deform_conv2d",
    "deform_conv3d",
    "make_deformable",
    "var_conv2d",
]

# Pickles name a class or a hook by its module, and must outlive the private ones.
for _named in (_adopt_offset_keys, *map(globals().get, __all__)):
    _named.__module__ = __name__
