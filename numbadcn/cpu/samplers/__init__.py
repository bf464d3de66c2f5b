"""Finds where a tile's taps lie, and reads their pixels."""
