"""Locate and sample: where a tile's taps lie, and how their pixels are read."""
