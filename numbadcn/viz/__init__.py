"""See where deformable layers look and whether it matters, and look at ragged batches and volumes.

Describe a layer with `Layer`, or `record` those of a PyTorch model, and hand it to any view. Points
are (y, x). Arrays of any kind go in, from the host or a GPU, and NumPy arrays come out.
"""

from numbadcn.viz import fields
from numbadcn.viz._batches import plot_ragged, plot_regions, plot_slices
from numbadcn.viz._bins import roi_layer
from numbadcn.viz._explorer import Explorer, explore
from numbadcn.viz._family import Volume, dcnv3_layer, dcnv4_layer, points_layer, ragged_layer
from numbadcn.viz._layer import Layer, sampling_points
from numbadcn.viz._maps import plot_dilation, plot_direction, plot_mask, plot_quiver, plot_readers, plot_size
from numbadcn.viz._models.intervening import Ablation, ablate, intervene
from numbadcn.viz._models.recording import record
from numbadcn.viz._photographs import read_image
from numbadcn.viz._points import Taps, animate, plot_attention, plot_taps, plot_trace
from numbadcn.viz._queries import Queries, attention_layer
from numbadcn.viz._receptive import plot_receptive_field, receptive_field
from numbadcn.viz._summary import LayerSummary, OffsetWarning, Summary, summary
from numbadcn.viz._tracing import Trace, readers, trace

__all__ = [
    "Ablation",
    "Explorer",
    "Layer",
    "LayerSummary",
    "OffsetWarning",
    "Queries",
    "Summary",
    "Taps",
    "Trace",
    "Volume",
    "ablate",
    "animate",
    "attention_layer",
    "dcnv3_layer",
    "dcnv4_layer",
    "explore",
    "fields",
    "intervene",
    "plot_attention",
    "plot_dilation",
    "plot_direction",
    "plot_mask",
    "plot_quiver",
    "plot_ragged",
    "plot_readers",
    "plot_receptive_field",
    "plot_regions",
    "plot_size",
    "plot_slices",
    "plot_taps",
    "plot_trace",
    "points_layer",
    "ragged_layer",
    "read_image",
    "readers",
    "receptive_field",
    "record",
    "roi_layer",
    "sampling_points",
    "summary",
    "trace",
]
