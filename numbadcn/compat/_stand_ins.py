"""Lists the modules that `install` can stand in for, and their members. `_rows` explains the signatures."""

import importlib.metadata
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import NoReturn

import torch

import numbadcn.torch as ours
from numbadcn.compat import _classes, _detection, _flow
from numbadcn.compat._detection import focal_loss, focal_loss_from_one, roi_align
from numbadcn.compat._operations import attention, convolution, mixing, packed_attention, roi_pooling, sensitive_pooling
from numbadcn.compat._rows import Row, stand_ins
from numbadcn.torch.conversion.originals import BY_NAME

Members = Mapping[str, object]

_STEPS = "kernel_h kernel_w stride_h stride_w pad_h pad_w dilation_h dilation_w"
_STEPS_3D = "kernel_d kernel_h kernel_w stride_d stride_h stride_w pad_d pad_h pad_w dilation_d dilation_h dilation_w"
_X_FIRST = (
    "kW:kernel_w kH:kernel_h dW:stride_w dH:stride_h padW:pad_w padH:pad_h dilationW:dilation_w dilationH:dilation_h"
)
_GROUPS = "group deformable_group"
_SENSITIVE = "no_trans spatial_scale output_dim group_size pooled_size part_size sample_per_part trans_std"

# DCNv2, and those of its forks that return their results.
_V2_GRADIENTS = "grad_input grad_offset grad_mask grad_weight grad_bias"
_RETURNED_POOLING = [
    (sensitive_pooling, f"input rois offset {_SENSITIVE} -> output output_count"),
    (sensitive_pooling, f"grad_output input rois offset count {_SENSITIVE} -> grad_input grad_offset"),
]


def _pair(name: str, rows: list[Row]) -> dict[str, object]:
    """Return the stand-ins for a forward and a backward function, whose `name` has `{}` for either word."""
    return stand_ins({name.format(word): row for word, row in zip(("forward", "backward"), rows, strict=True)})


def _returning(name: str, operands: str, numbers: str, gradients: str) -> dict[str, object]:
    forward, backward = f"{operands} {numbers} -> output", f"{operands} grad_output {numbers} -> {gradients}"
    return _pair(name, [(convolution, forward), (convolution, backward)])


_DCNV2 = {
    **_returning("dcn_v2_{}", "input weight bias offset mask", f"{_STEPS} deformable_group", _V2_GRADIENTS),
    **_pair("dcn_v2_psroi_pooling_{}", _RETURNED_POOLING),
}
_V1_GRADIENTS = _V2_GRADIENTS.replace(" grad_mask", "")
_DCN = {
    **_returning("deform_conv_{}", "input weight bias offset", f"{_STEPS} {_GROUPS} step", _V1_GRADIENTS),
    **_returning(
        "modulated_deform_conv_{}", "input weight bias offset mask", f"{_STEPS} {_GROUPS} step", _V2_GRADIENTS
    ),
    **_pair("deform_psroi_pooling_{}", _RETURNED_POOLING),
}
_D3D = _returning("deform_conv_{}", "input weight bias offset", f"{_STEPS_3D} {_GROUPS} step", _V1_GRADIENTS)

# The functions of mmdetection's first extension and of all that descend from it, which fill their callers' tensors.
_V1, _V2 = f"{_X_FIRST} {_GROUPS}", f"{_STEPS} {_GROUPS} with_bias"
_V2_OPERANDS = "input weight bias ones offset mask"
_V1_ROWS = {
    "forward": (convolution, f"input weight offset output columns ones {_V1} im2col_step"),
    "backward_input": (
        convolution,
        f"input offset grad_output grad_input grad_offset weight columns {_V1} im2col_step",
    ),
    "backward_parameters": (convolution, f"input offset grad_output grad_weight columns ones {_V1} scale im2col_step"),
}
_V2_ROWS = [
    (convolution, f"{_V2_OPERANDS} output columns {_V2}"),
    (convolution, f"{_V2_OPERANDS} columns grad_input grad_weight grad_bias grad_offset grad_mask grad_output {_V2}"),
]
_FILLED_POOLING = [
    (sensitive_pooling, f"input rois offset output output_count {_SENSITIVE}"),
    (sensitive_pooling, f"grad_output input rois offset count grad_input grad_offset {_SENSITIVE}"),
]


def _filling(first: str = "deform_conv_{}", second: str = "modulated_deform_conv_{}") -> dict[str, object]:
    return stand_ins({first.format(word): row for word, row in _V1_ROWS.items()}) | _pair(second, _V2_ROWS)


_CONVOLUTIONS = _filling()

# Attention. mmcv passes the three gradients to be filled, where the others have `im2col_step`.
_LEVELS, _ATTENDED = "value sizes starts", "grad_value grad_locations grad_weights"
_ATTENTION = _pair(
    "ms_deform_attn_{}",
    [
        (attention, f"{_LEVELS} locations weights im2col_step? -> output"),
        (
            attention,
            f"{_LEVELS} locations weights grad_output grad_value? grad_locations? grad_weights? im2col_step? "
            f"-> {_ATTENDED}",
        ),
    ],
)

# DCNv3, whose first version and detrex's copy have no `remove_center`, and DCNv4.
_MIXING = f"{_STEPS} group group_channels offset_scale"
_DCNV3 = _pair(
    "dcnv3_{}",
    [
        (mixing, f"input offset mask {_MIXING} step remove_center? -> output"),
        (mixing, f"input offset mask {_MIXING} grad_output step remove_center? -> grad_input grad_offset grad_mask"),
    ],
)
_V4_END = "remove_center d_stride block_thread softmax"
_DCNV4 = _pair(
    "dcnv4_{}",
    [
        (mixing, f"input offset_mask {_MIXING} step {_V4_END} -> output"),
        (mixing, f"input offset_mask {_MIXING} step grad_output {_V4_END} -> grad_input grad_offset_mask"),
    ],
) | _pair(
    "flash_deform_attn_{}",
    [
        (packed_attention, f"{_LEVELS} packed step points d_stride block_thread -> output"),
        (packed_attention, f"{_LEVELS} packed grad_output step points d_stride block_thread -> grad_value grad_packed"),
    ],
)

# What detectors need besides.
_POOLED = "pooled_height:pooled_h pooled_width:pooled_w spatial_scale sampling_ratio gamma"
_ALIGNED = "aligned_height:pooled_h aligned_width:pooled_w spatial_scale sampling_ratio pool_mode aligned"
_CORRELATED = (
    "kH:kernel_h kW:kernel_w patchH:patch_h patchW:patch_w padH:pad_h padW:pad_w dilationH:dilation_h "
    "dilationW:dilation_w dilation_patchH:gap_h dilation_patchW:gap_w dH:stride_h dW:stride_w"
)
_MMCV = stand_ins(
    {
        "correlation_forward": (_flow.correlation, f"input1 input2 output {_CORRELATED}"),
        "correlation_backward": (_flow.correlation, f"grad_output input1 input2 grad_input1 grad_input2 {_CORRELATED}"),
        "deform_roi_pool_forward": (roi_pooling, f"input rois offset output {_POOLED}"),
        "deform_roi_pool_backward": (roi_pooling, f"grad_output input rois offset grad_input grad_offset {_POOLED}"),
        "roi_align_forward": (roi_align, f"input rois output argmax_y argmax_x {_ALIGNED}"),
        "roi_align_backward": (roi_align, f"grad_output rois argmax_y argmax_x grad_input {_ALIGNED}"),
        "sigmoid_focal_loss_forward": (focal_loss, "input target weight output gamma alpha"),
        "sigmoid_focal_loss_backward": (focal_loss, "input target weight grad_input gamma alpha"),
    }
) | {
    **{name: getattr(_detection, name) for name in ("nms", "softnms", "nms_match")},
    **{name: getattr(_detection, name) for name in ("masked_im2col_forward", "masked_col2im_forward")},
    "get_compiler_version": lambda: "none (numbadcn stands in)",
    "get_compiling_cuda_version": lambda: "not available",
}
_BINS, _INPUT_SIZE = "spatial_scale pooled_h pooled_w", "input_size_n input_size_c input_size_h input_size_w"
_MASKRCNN = stand_ins(
    {
        "roi_align_forward": (roi_align, f"input rois {_BINS} sampling_ratio -> output"),
        "roi_align_backward": (roi_align, f"grad_output rois {_BINS} {_INPUT_SIZE} sampling_ratio -> grad_input"),
        "sigmoid_focalloss_forward": (focal_loss_from_one, "input target classes gamma alpha -> output"),
        "sigmoid_focalloss_backward": (
            focal_loss_from_one,
            "input target grad_output classes gamma alpha -> grad_input",
        ),
    }
) | {
    **_CONVOLUTIONS,
    **_pair("deform_psroi_pooling_{}", _FILLED_POOLING),
    "nms": _detection.nms_in_order,
    "ml_nms": _detection.nms_by_label,
}


def _autograd_function(name: str) -> dict[str, object]:
    return {name: type(name, (torch.autograd.Function,), {"apply": staticmethod(BY_NAME[name])})}


def _partly(module: str, members: Members) -> dict[str, Members]:
    """Return the entry of a module that has other operators too. Those import, and fail only when they are called."""

    def member(name: str) -> Callable[..., NoReturn]:
        def missing(*args: object, **kwargs: object) -> NoReturn:
            raise NotImplementedError(f"{module}.{name} is missing: numbadcn has no stand-in for that operator")

        if name.startswith("__"):
            raise AttributeError(name)
        return missing

    return {module: {**members, "__getattr__": member}}


_FLASH = _autograd_function("FlashDeformAttnFunction")
_V4_FUNCTIONS = _autograd_function("DCNv4Function") | _FLASH
_V4_MODULES = {"DCNv4": _classes.DCNv4, "FlashDeformAttn": _classes.FlashDeformAttn}
FLASH_SOURCE = "DCNv4.functions.flash_deform_attn_func"  # which cannot be imported without a GPU that it knows

# Codebases copy these into packages of their own, so they are known by the last part of their names.
VENDORED: dict[str, Members] = {
    "dcn_v2": {
        "dcn_v2_conv": BY_NAME["_DCNv2"],
        "dcn_v2_pooling": BY_NAME["_DCNv2Pooling"],
        "DCN": _classes.DCN,
        "DCNv2": _classes.DCNv2,
        "DCNPooling": ours.DCNPooling,
        "DCNv2Pooling": ours.DCNv2Pooling,
    },
    "deform_conv_cuda": _filling("deform_conv_{}_cuda", "modulated_deform_conv_cuda_{}"),
    "deform_conv_ext": _CONVOLUTIONS,
    "deform_pool_cuda": _pair("deform_psroi_pooling_cuda_{}", _FILLED_POOLING),
    "deform_pool_ext": _pair("deform_psroi_pooling_{}", _FILLED_POOLING),
}
STAND_INS: dict[str, Members] = {
    "_ext": _DCNV2,
    **VENDORED,
    "DCN": _DCN,
    "D3D": _D3D,
    "DCNv3": _DCNV3,
    "DCNv4": _V4_FUNCTIONS | _V4_MODULES,
    "DCNv4.ext": _DCNV4,
    "DCNv4.functions": _V4_FUNCTIONS,
    "DCNv4.functions.dcnv4_func": _V4_FUNCTIONS,
    FLASH_SOURCE: _FLASH,
    "DCNv4.modules": _V4_MODULES,
    "DCNv4.modules.dcnv4": _V4_MODULES,
    "MultiScaleDeformableAttention": _ATTENTION,
    "alt_cuda_corr": {"forward": _flow.look_up, "backward": _flow.look_up_backward},
    "spatial_correlation_sampler": {
        "spatial_correlation_sample": _flow.spatial_correlation_sample,
        "SpatialCorrelationSampler": _flow.SpatialCorrelationSampler,
    },
    "groundingdino._C": _ATTENTION,
    "detrex._C": _ATTENTION | _DCNV3,
    "basicsr.ops.dcn.deform_conv_ext": _CONVOLUTIONS,
    **_partly("mmcv._ext", _CONVOLUTIONS | _ATTENTION | _MMCV),
    **_partly("maskrcnn_benchmark._C", _MASKRCNN),
    **_partly("dyhead._C", _MASKRCNN),
}

# Other parts of detectron2 take the presence of its `_C` to mean all of it, so only its deformable layers see this one.
DETECTRON2 = _CONVOLUTIONS | {"deform_conv_backward_filter": _CONVOLUTIONS["deform_conv_backward_parameters"]}

# What `torch.utils.cpp_extension.load` gives for a source file. It builds only if some other member is asked for.
BUILT: dict[str, Members] = {
    "*/deform_conv_ext.cpp": _CONVOLUTIONS,
    "*/deform_conv_cuda.cpp": VENDORED["deform_conv_cuda"],
    "*/dcn_v2_cuda.cu": _DCNV2,
    "*/ms_deform_attn_cuda.cu": _ATTENTION,
    "*/basicsr/ops/*": {},  # importing BasicSR would build StyleGAN's operators too
}

# The Python files over a compiled module, which have tensors filled by copying. Where the compiled module is ours,
# their `autograd.Function`s therefore give way to our own functions. Vendored copies may differ, and keep their own.
WRAPPERS = {
    **{
        f"mmcv.ops.{name}": "mmcv._ext"
        for name in ("deform_conv", "modulated_deform_conv", "deform_roi_pool", "multi_scale_deform_attn")
    },
    "basicsr.ops.dcn.deform_conv": "basicsr.ops.dcn.deform_conv_ext",
    "detectron2.layers.deform_conv": "detectron2._C",
    "detrex.layers.multi_scale_deform_attn": "detrex._C",
    "detrex.layers.dcn_v3": "detrex._C",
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
