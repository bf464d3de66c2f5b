"""The forward kernels that use no tensor cores, and the finish that all share."""
