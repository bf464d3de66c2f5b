"""Locate and sample: which input pixels a tap reads, and their weights."""
