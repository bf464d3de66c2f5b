"""These kernels copy, add, split and sum strided arrays."""
