"""Provides inference layers that need no PyTorch. They run on every backend, and pack and upload their weights once."""

from numbadcn.layers._base import Graph, Layer
from numbadcn.layers._containers import Concat, Sequential
from numbadcn.layers._convolutions import Conv2d, Conv3d, ConvTranspose2d, ConvTranspose3d, Linear, VarConv2d
from numbadcn.layers._dcn import DCN
from numbadcn.layers._deformable import DeformConv2d
from numbadcn.layers._elementwise import Activation, Affine, Constant, Elementwise
from numbadcn.layers._filters import BatchNorm
from numbadcn.layers._model import Model
from numbadcn.layers._nodes import Input, Node
from numbadcn.layers._onnx import OnnxModel, from_onnx
from numbadcn.layers._plugin import DCNv2Plugin
from numbadcn.layers._pools import AvgPool2d, GlobalAvgPool2d, GlobalMaxPool2d, MaxPool2d
from numbadcn.layers._resampling import GridSample, Resize
from numbadcn.layers._shapes import Permute, Reshape, Slice, Split, concatenate

__all__ = [
    "DCN",
    "Activation",
    "Affine",
    "AvgPool2d",
    "BatchNorm",
    "Concat",
    "Constant",
    "Conv2d",
    "Conv3d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "DCNv2Plugin",
    "DeformConv2d",
    "Elementwise",
    "GlobalAvgPool2d",
    "GlobalMaxPool2d",
    "Graph",
    "GridSample",
    "Input",
    "Layer",
    "Linear",
    "MaxPool2d",
    "Model",
    "Node",
    "OnnxModel",
    "Permute",
    "Reshape",
    "Resize",
    "Sequential",
    "Slice",
    "Split",
    "VarConv2d",
    "concatenate",
    "from_onnx",
]
