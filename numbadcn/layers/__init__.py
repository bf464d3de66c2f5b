"""Provides inference layers that need no PyTorch. They run on every backend, and pack and upload their weights once."""

from numbadcn.layers._base import Graph, Layer
from numbadcn.layers._containers import Concat, Sequential
from numbadcn.layers._convolutions import Conv2d, Conv3d, ConvTranspose3d, Linear, VarConv2d
from numbadcn.layers._dcn import DCN
from numbadcn.layers._filters import BatchNorm
from numbadcn.layers._plugin import DCNv2Plugin
from numbadcn.layers._pools import AvgPool2d, GlobalAvgPool2d, GlobalMaxPool2d, MaxPool2d

__all__ = [
    "DCN",
    "AvgPool2d",
    "BatchNorm",
    "Concat",
    "Conv2d",
    "Conv3d",
    "ConvTranspose3d",
    "DCNv2Plugin",
    "GlobalAvgPool2d",
    "GlobalMaxPool2d",
    "Graph",
    "Layer",
    "Linear",
    "MaxPool2d",
    "Sequential",
    "VarConv2d",
]
