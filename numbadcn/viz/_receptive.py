"""Finds from gradients what an output depends on, through plain layers, branches, skips and the offsets too."""

from collections.abc import Sequence
from typing import Unpack

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Colormap, LinearSegmentedColormap, LogNorm
from matplotlib.image import AxesImage

from numbadcn.core.arrays import Array, to_host
from numbadcn.viz._grid import checked_index
from numbadcn.viz._models.recording import Module, spread
from numbadcn.viz._pictures import DARK, Picture, Scene, listed_pictures
from numbadcn.viz._style import FIELD_COLOUR, Style

FAINTEST = 1e-4  # of the peak, where the colours begin
_FADING = LinearSegmentedColormap.from_list("field", [(*FIELD_COLOUR, 0.15), (*FIELD_COLOUR, 0.9)])


def receptive_field(
    model: Module,
    input: object,
    layer: object,
    pixel: int | Sequence[int],
    *,
    item: int = 0,
    channels_last: bool | None = None,
) -> np.ndarray:
    """Return how much one output depends on each pixel of a PyTorch model's input, as (H, W).

    It takes the gradient, by the input, of that output's squared length over its channels. The result is the length of
    that gradient over the input's channels.

    Args:
        model: A PyTorch module. It runs in eval mode, and is left as it was.
        input: (N, C, H, W); a list of images (C, H, W); or a tuple or dict of the model's inputs.
        layer: Any module of the model or its name, an entry of `record`, or `None` for the model itself.
        pixel: (y, x) in the layer's output, or the number of a query or token.
        item: The item of the layer's output. The field lies over the image of that number among the inputs.
        channels_last: Whether that output has its channels last. By default, those of tokens, DCNv3 and DCNv4 have.

    Examples:
        >>> field = nd.viz.receptive_field(nd.torch.DCN(3, 8, 3, padding=1), torch.rand(1, 3, 9, 9), None, (4, 4))
        >>> field.shape, int((field > 0).sum())
        ((9, 9), 9)
    """
    from numbadcn.viz._models.gradient import field_of

    return field_of(model, spread(model, input), layer, pixel, item, channels_last)


def checked_field(field: Array) -> np.ndarray:
    values = to_host("field", field)
    if values.ndim != 2 or not values.size:
        raise ValueError(f"field has shape {values.shape}; expected (H, W), as viz.receptive_field gives")
    return values


def shares_of_peak(field: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(field), field, 0) / (field[np.isfinite(field)].max(initial=0) or 1)


def extent_of(field: np.ndarray) -> str:
    if undefined := np.count_nonzero(~np.isfinite(field)):
        return f"{undefined:,} pixels are not finite"
    return "{}x{} px".format(*(np.ptp(each) + 1 if each.size else 0 for each in np.nonzero(field)))


def lay_field(
    scene: Scene, field: np.ndarray, cmap: Colormap = _FADING, vmin: float = FAINTEST, vmax: float = 1
) -> AxesImage:
    """Draw a receptive field over a scene, by default in one colour whose opacity is the scale."""
    return scene.lay(np.ma.masked_equal(shares_of_peak(field), 0), scene.edges, cmap=cmap, norm=LogNorm(vmin, vmax))


def plot_receptive_field(
    image: Picture | None, field: Array, *, item: int = 0, ax: Axes | None = None, **style: Unpack[Style]
) -> AxesImage:
    """Draw a `receptive_field` over the image, as shares of its peak on a log scale, and return its `AxesImage`.

    Pixels that do not count at all stay bare. `plot_trace(..., field=field)` draws it under a trace.

    `field` is (H, W). The other arguments are those of `plot_taps`.

    Examples:
        >>> images = torch.rand(1, 3, 9, 9)
        >>> field = nd.viz.receptive_field(nd.torch.DCN(3, 8, 3, padding=1), images, None, (4, 4))
        >>> drawn = nd.viz.plot_receptive_field(images, field)
    """
    values = checked_field(field)
    found = [np.full((*values.shape, 3), DARK)] if image is None else listed_pictures(image)
    picture = found[checked_index("item", item, len(found)) if len(found) > 1 else 0]
    scene = Scene(picture, f"receptive field: {extent_of(values)}", ax, style, dim=0.55)
    drawn = lay_field(scene, values, **scene.scale(_FADING, FAINTEST, 1))
    scene.add_bar(drawn, "share of the peak")
    return drawn
