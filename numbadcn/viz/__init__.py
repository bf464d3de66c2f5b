"""See where a deformable layer looks, and look at ragged batches and volumes.

Describe a layer with `Layer`, or `record` those of a PyTorch model, and hand it to any view. Points
are (y, x). Arrays of any kind go in, from the host or a GPU, and NumPy arrays come out.
"""

from numbadcn.viz import fields
from numbadcn.viz._batches import plot_ragged, plot_regions, plot_slices
from numbadcn.viz._explorer import Explorer, explore
from numbadcn.viz._family import Volume, dcnv3_layer, dcnv4_layer, ragged_layer
from numbadcn.viz._layer import Layer, sampling_points
from numbadcn.viz._maps import plot_dilation, plot_direction, plot_mask, plot_quiver, plot_readers, plot_size
from numbadcn.viz._points import Taps, animate, plot_taps, plot_trace
from numbadcn.viz._recording import record
from numbadcn.viz._summary import LayerSummary, OffsetWarning, Summary, summary
from numbadcn.viz._tracing import Trace, readers, trace

__all__ = [
    "Explorer",
    "Layer",
    "LayerSummary",
    "OffsetWarning",
    "Summary",
    "Taps",
    "Trace",
    "Volume",
    "animate",
    "dcnv3_layer",
    "dcnv4_layer",
    "explore",
    "fields",
    "plot_dilation",
    "plot_direction",
    "plot_mask",
    "plot_quiver",
    "plot_ragged",
    "plot_readers",
    "plot_regions",
    "plot_size",
    "plot_slices",
    "plot_taps",
    "plot_trace",
    "ragged_layer",
    "readers",
    "record",
    "sampling_points",
    "summary",
    "trace",
]
