"""These kernels give the derivatives of a `Warp`. `gather` and `multiply` take any, and `patch_*` wide windows."""
