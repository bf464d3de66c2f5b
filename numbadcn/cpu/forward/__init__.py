"""Combine and finish: the products that turn a tile of columns into outputs."""
