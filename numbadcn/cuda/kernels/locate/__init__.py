"""These kernels work out where taps lie, for others to read: the levels of a pyramid, and the bins of boxes."""
