"""The operations in plain NumPy and SciPy, in float64: the oracle that the kernels are tested against."""
