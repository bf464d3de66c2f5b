"""Runs the operations in plain NumPy and SciPy, in float64. The kernels are tested against these results."""
