"""Compiles kernels and runs programs on a GPU."""
