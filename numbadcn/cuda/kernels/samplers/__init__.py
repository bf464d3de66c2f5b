"""Samplers work out which input pixels a tap reads, and their weights."""
