"""Elementwise kernels and reductions over strided arrays."""
