"""Runs other codebases' deformable models with no edits and no compiler. Importing it changes nothing: call `install`.

The classes here have the signatures and the keys of the originals.
"""

from numbadcn.compat._classes import (
    DCN,
    DCNv2,
    DCNv3,
    DCNv4,
    DeformConv2dPack,
    FlashDeformAttn,
    GuidedDCN,
    ModulatedDeformConv2dPack,
)
from numbadcn.compat._flow import SpatialCorrelationSampler, softsplat
from numbadcn.compat._installing import install, uninstall

__all__ = [
    "DCN",
    "DCNv2",
    "DCNv3",
    "DCNv4",
    "DeformConv2dPack",
    "FlashDeformAttn",
    "GuidedDCN",
    "ModulatedDeformConv2dPack",
    "SpatialCorrelationSampler",
    "install",
    "softsplat",
    "uninstall",
]

# Pickles name a class by its module, and must outlive the private ones.
for _named in map(globals().get, __all__):
    _named.__module__ = __name__
