"""Describes RoI pooling: each box is a query, and each of its bins is a tap that takes the mean of many samples."""

from collections.abc import Sequence

import numpy as np

from numbadcn.core.arrays import Array, to_host
from numbadcn.core.geometry import SIDE_LIMIT, PerAxis, per_axis
from numbadcn.ops.checks import checked_scale
from numbadcn.ops.roi import _checked_samples
from numbadcn.sampling.boxes import Boxes, bin_graph
from numbadcn.sampling.rules import checked_rule
from numbadcn.viz._grid import Reads, Size, checked_index
from numbadcn.viz._queries import Queries
from numbadcn.viz._sampler import Samples


class Bins(Queries):
    """These `Queries` also know the outline of each bin, and the pixels that it reads."""

    def __init__(self, name: str, items: int, size: Size, rois: np.ndarray, offset: np.ndarray, cuts: Boxes) -> None:
        edges = corners = rois[:, 2:0:-1], rois[:, :2:-1]
        if cuts.sensitive:
            low, high = (np.sign(edge) * np.floor(np.abs(edge) + 0.5) for edge in corners)
            edges = low, np.maximum(high + 1, low + 0.1 / cuts.spatial_scale)
        low, high = (edge * cuts.spatial_scale for edge in edges)
        places, sides = np.indices(cuts.bins).reshape(2, -1).T, (high - low)[:, None]
        y, x = (places * cuts.parts // cuts.bins).T
        shifts = np.moveaxis(offset.reshape(len(offset), offset.shape[1] // 2, 2, *cuts.parts)[:, :, ::-1, y, x], 2, 3)
        moves = (shifts * cuts.offset_scale * sides[:, None]).astype(offset.dtype)
        in_item = np.where(np.arange(items)[:, None] == np.trunc(rois[:, 0]), 1, np.nan)[..., None]
        references = in_item[..., None] * (low[:, None] + (places + 0.5) / cuts.bins * sides) / size
        boxes, moves = in_item * np.hstack([low, high]) / (size * 2), np.broadcast_to(moves, (items, *moves.shape))
        rule, levels = checked_rule("linear", "replicate", 2), np.zeros(len(places), np.intp)
        super().__init__(name, ("box", "class"), [size], levels, references, moves, None, boxes, rule)
        options = places, np.array(cuts.bins), np.array(size), cuts.samples, cuts.spatial_scale, cuts.offset_scale
        samples = bin_graph(cuts.sensitive)(*(edge[:, None, None] for edge in corners), shifts, *options)
        # (R, M, T, 2, 4): along y and x, where a bin's samples begin, their step, their number and the share of each.
        self._runs = np.stack(np.broadcast_arrays(*samples[:4]), axis=-1)
        self._bins, is_in = cuts.bins, ~np.isnan(in_item[..., 0])
        self._owners: list[int] = np.where(is_in.any(axis=0), is_in.argmax(axis=0), -1).tolist() if items else []

    def _outlines(self, outputs: np.ndarray, item: int, group: int | None) -> np.ndarray:
        """Return the top, left, bottom and right of some boxes' moved bins, from 0 to 1, as (M, T, P, 4)."""
        assert self.boxes is not None
        centres, boxes = (
            (self._placed(outputs, item, group)[1] + 0.5) / self.input_size,
            self.boxes[item, outputs[:, 1]],
        )
        halves = (boxes[:, 2:] - boxes[:, :2]) / self._bins / 2
        return np.concatenate([centres - halves, centres + halves], axis=-1)

    def _runs_of(self, outputs: np.ndarray, group: int | None) -> np.ndarray:
        """Return the runs of some boxes' samples, as (4, M, T, P, 2)."""
        return np.moveaxis(self._pick(np.moveaxis(self._runs, 0, 2)[None], 0, group)[:, :, outputs[:, 1]], -1, 0)

    def _reads_nothing(self, outputs: np.ndarray, item: int, group: int | None) -> np.ndarray:
        _, _, totals, shares = self._runs_of(outputs, group)
        return (totals == 0).any(axis=-1) & ~np.isnan(shares).any(axis=-1)

    def _samples(self, outputs: np.ndarray, item: int, group: int | None, level: int | None = None) -> list[Samples]:
        checked_index("level", level or 0, 1)
        firsts, steps, totals, shares = self._runs_of(outputs, group)[:, :, :, None]
        numbers = np.indices(totals.reshape(-1, 2).max(axis=0).astype(np.intp)).reshape(2, -1).T[:, None]
        exists = (numbers < totals).all(axis=-1)
        points = np.where(exists[..., None], firsts + numbers * steps, np.nan).reshape(len(exists), -1, len(outputs), 2)
        masks = np.where(exists, shares.prod(axis=-1), 0).reshape(points.shape[:-1])
        return [Samples(Reads(self._rule, points, self.input_size), masks, start=0)]


def roi_layer(
    input_shape: Sequence[int],
    rois: Array,
    offset: Array,
    spatial_scale: float = 1.0,
    gamma: float = 0.1,
    *,
    pooled_size: PerAxis | None = None,
    samples: int | None = None,
    name: str = "",
) -> Queries:
    """Return the `Queries` of a `deform_roi_pool`: a query for each box, and a tap at the centre of each of its bins.

    Args:
        input_shape: (N, C, H, W).
        rois: The boxes, (R, 5). Each is an image's index, and then x1, y1, x2 and y2.
        offset: A move for each bin, (R, 2, Ph, Pw), with x first.
        spatial_scale: As in `deform_roi_pool`, as is `gamma`.
        pooled_size: With it, the layer shows a `deform_psroi_pool`, and has a head for each class. `offset` is then
            (R, 2 * classes, Zh, Zw), and `gamma` is that operation's `trans_std`.
        samples: The operation's `sampling_ratio` or `sample_per_part`. `None` is that argument's default.
        name: What views call the layer.

    Examples:
        >>> layer = nd.viz.roi_layer((1, 4, 16, 16), np.array([[0.0, 2, 2, 12, 12]]), np.zeros((1, 2, 3, 3)))
        >>> layer.points().shape
        (1, 1, 1, 9, 2)
    """
    corners, moves = to_host("rois", rois).astype(np.float64), to_host("offset", offset)
    if len(input_shape) != 4 or moves.ndim != 4 or corners.shape != (len(moves), 5) or moves.shape[1] % 2:
        raise ValueError(
            f"input_shape, rois and offset are {tuple(input_shape)}, {corners.shape} and {moves.shape}; "
            "expected (N, C, H, W), (R, 5) and (R, 2 * classes, rows, columns)"
        )
    sensitive, parts = pooled_size is not None, moves.shape[2:]
    bins = parts if pooled_size is None else per_axis("pooled_size", pooled_size, 2)
    count = 4 * sensitive if samples is None else _checked_samples("samples", samples, 1 if sensitive else -SIDE_LIMIT)
    cuts = Boxes(sensitive, bins, parts, (1, 1), count, checked_scale(spatial_scale), checked_scale(gamma))
    return Bins(name, input_shape[0], tuple(input_shape[2:]), corners, moves, cuts)
