"""Numbers the pixels of every map that a model makes of its pictures, so that a `Flow` can follow them."""

import math

import numpy as np
import torch
from torch import Tensor

from numbadcn.viz._charts import chart_at


class Atlas:
    """Holds a chart's entry for each number. The number 0 is padding, and a later map has larger numbers."""

    def __init__(self) -> None:
        self._entries, self._count = np.full((1, 3), np.nan, np.float32), 1

    def add(self, charts: np.ndarray, device: torch.device) -> Tensor:
        """Return new numbers for the pixels of some `charts` (..., 3)."""
        start, self._count = self._count, self._count + math.prod(charts.shape[:-1])
        if self._count > len(self._entries):
            self._entries = np.concatenate([self._entries[:start], np.empty((self._count, 3), np.float32)])
        self._entries[start : self._count] = charts.reshape(-1, 3)
        return torch.arange(start, self._count, dtype=torch.int32, device=device).view(charts.shape[:-1])

    def charts(self, numbers: Tensor) -> np.ndarray:
        """Return the entries (..., 3) of some `numbers`."""
        return self._entries[numbers.cpu().numpy()]

    def sampled(self, numbers: Tensor, points: np.ndarray) -> Tensor | None:
        """Return the numbers of new maps, whose pixels lie at `points` (H, W, 2) of the maps of `numbers` (..., h, w).

        Each map may also have points of its own. What is spread out from a single pixel lies nowhere, and is `None`.
        """
        size, new_size = tuple(numbers.shape[-2:]), points.shape[-3:-1]
        if size == new_size and (points == np.moveaxis(np.indices(size), 0, -1)).all():
            return numbers
        if size == (1, 1) or not numbers.numel():
            return None
        maps = numbers.reshape(-1, *size)
        pairs = zip(maps, np.broadcast_to(points, (len(maps), *new_size, 2)), strict=True)
        charts = np.stack([chart_at(self.charts(each), own) for each, own in pairs])
        return self.add(charts, numbers.device).view(*numbers.shape[:-2], *new_size)
