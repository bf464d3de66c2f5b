"""Holds the integers that steer a kernel, such as a ragged batch's sizes."""

import numpy as np

from numbadcn.core.arrays.base import GpuLibrary, Native

# A ragged batch's table names the item of one pixel in 2**INDEX_SHIFT, so that a search for a pixel is short.
INDEX_SHIFT = 7

# A row of a table of regions. Each end is an offset and three strides.
SIZE, SOURCE, DESTINATION, REGION_FIELDS = slice(0, 3), slice(3, 7), slice(7, 11), 11


class Table:
    """A table is an int64 array that never changes, and goes to each GPU once."""

    def __init__(self, host: np.ndarray) -> None:
        self.host = np.array(host, np.int64, order="C")
        self.host.flags.writeable = False
        self._copies: dict[tuple[GpuLibrary, int], Native] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return Table, (self.host,)

    def address(self, library: GpuLibrary, device: int) -> int:
        if (library, device) not in self._copies:
            self._copies.setdefault((library, device), library.from_numpy(self.host, device))
        return library.address(self._copies[library, device])
