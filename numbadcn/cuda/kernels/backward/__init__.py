"""These kernels work out gradients."""
