"""Device code. Start with `deform_im2col`, then `fused`."""
