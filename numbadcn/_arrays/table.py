"""Integers that steer a kernel, such as a ragged batch's sizes."""

from typing import Any

import numpy as np

from numbadcn._arrays.base import Array, GpuLibrary


class Table:
    """An int64 array that never changes, and goes to each GPU once."""

    def __init__(self, host: np.ndarray) -> None:
        self.host = np.array(host, np.int64, order="C")
        self.host.flags.writeable = False
        self._copies: dict[tuple[GpuLibrary, int], Array] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Table, (self.host,)

    def address(self, library: GpuLibrary, device: int) -> int:
        if (library, device) not in self._copies:
            self._copies.setdefault((library, device), library.from_numpy(self.host, device))
        return library.address(self._copies[library, device])
