"""The tensor-core convolution. Start with `convolve`."""
