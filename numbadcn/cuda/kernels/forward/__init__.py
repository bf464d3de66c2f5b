"""These forward kernels use no tensor cores. `finish` ends every convolution, the fused one too."""
