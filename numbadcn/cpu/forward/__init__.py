"""Holds the products that turn a tile of columns into outputs."""
