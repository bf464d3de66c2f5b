"""These modules make up the convolution on the tensor cores. Start with `convolve`."""
