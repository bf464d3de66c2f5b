"""Lists the modules that `install` can stand in for, and their members."""

import importlib.metadata
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import NoReturn

import torch

import numbadcn.torch as ours
from numbadcn.compat import _classes, _extensions
from numbadcn.torch.conversion.originals import BY_NAME


def _functions(*starts: str) -> dict[str, object]:
    return {name: each for name, each in vars(_extensions).items() if name.startswith(starts)}


def _autograd_function(name: str) -> dict[str, object]:
    return {name: type(name, (torch.autograd.Function,), {"apply": staticmethod(BY_NAME[name])})}


def _missing_from(module: str) -> Callable[[str], object]:
    """Return a module's `__getattr__`, by which any other operator imports, and fails only when it is called."""

    def member(name: str) -> Callable[..., NoReturn]:
        def missing(*args: object, **kwargs: object) -> NoReturn:
            raise NotImplementedError(
                f"{module}.{name} is missing: numbadcn stands in only for the deformable operators"
            )

        if name.startswith("__"):
            raise AttributeError(name)
        return missing

    return member


_CONVOLUTIONS, _ATTENTION = _functions("deform_conv_", "modulated_deform_conv_"), _functions("ms_deform_attn_")
_FLASH = _autograd_function("FlashDeformAttnFunction")
_V4_FUNCTIONS = _autograd_function("DCNv4Function") | _FLASH
_V4_MODULES = {"DCNv4": _classes.DCNv4, "FlashDeformAttn": _classes.FlashDeformAttn}
FLASH_SOURCE = "DCNv4.functions.flash_deform_attn_func"  # which cannot be imported without a GPU that it knows

STAND_INS: dict[str, Mapping[str, object]] = {
    "_ext": _functions("dcn_v2_"),
    "dcn_v2": {
        "dcn_v2_conv": BY_NAME["_DCNv2"],
        "dcn_v2_pooling": BY_NAME["_DCNv2Pooling"],
        "DCN": _classes.DCN,
        "DCNv2": _classes.DCNv2,
        "DCNPooling": ours.DCNPooling,
        "DCNv2Pooling": ours.DCNv2Pooling,
    },
    "DCNv3": _functions("dcnv3_f", "dcnv3_b"),
    "DCNv4": _V4_FUNCTIONS | _V4_MODULES,
    "DCNv4.ext": _functions("dcnv4_", "flash_deform_attn_"),
    "DCNv4.functions": _V4_FUNCTIONS,
    "DCNv4.functions.dcnv4_func": _V4_FUNCTIONS,
    FLASH_SOURCE: _FLASH,
    "DCNv4.modules": _V4_MODULES,
    "DCNv4.modules.dcnv4": _V4_MODULES,
    "MultiScaleDeformableAttention": _ATTENTION,
    "groundingdino._C": _ATTENTION,
    "basicsr.ops.dcn.deform_conv_ext": _CONVOLUTIONS,
    "mmcv._ext": _CONVOLUTIONS
    | _ATTENTION
    | _functions("deform_roi_pool_")
    | {"__getattr__": _missing_from("mmcv._ext")},
}

# Other parts of detectron2 take the presence of its `_C` to mean all of it, so only its deformable layers see this one.
DETECTRON2 = _CONVOLUTIONS

# The Python files over a compiled module. Some refuse the CPU, and all have tensors filled by copying. Where the
# compiled module is ours, their `autograd.Function`s therefore give way to our own functions.
WRAPPERS = {
    **{
        f"mmcv.ops.{name}": "mmcv._ext"
        for name in ("deform_conv", "modulated_deform_conv", "deform_roi_pool", "multi_scale_deform_attn")
    },
    "basicsr.ops.dcn.deform_conv": "basicsr.ops.dcn.deform_conv_ext",
    "detectron2.layers.deform_conv": "detectron2._C",
    "groundingdino.models.GroundingDINO.ms_deform_attn": "groundingdino._C",
}


def _from_torchvision(name: str) -> object:
    return getattr(importlib.import_module("torchvision.transforms._functional_tensor"), name)


# Deformable DETR reads torchvision 0.10 and later as 0.1, and then imports a name that those lack.
ADDED = {"torchvision.ops.misc": {"_NewEmptyTensorOp": SimpleNamespace(apply=torch.reshape)}}

# Modules that have since been withdrawn, each with the module whose presence shows that it is needed.
WITHDRAWN: dict[str, tuple[str, dict[str, object]]] = {
    "pkg_resources": ("DCNv3", {"get_distribution": importlib.metadata.distribution}),  # InternImage reads a version
    "torchvision.transforms.functional_tensor": ("basicsr", {"__getattr__": _from_torchvision}),
}
