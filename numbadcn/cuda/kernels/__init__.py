"""This package holds the code that runs on the GPU. Start with `deform_im2col`, then `fused.convolve`."""

import numpy as np

# numba-cuda 0.30 reads this name when it first compiles, and NumPy 2.5 removed it.
vars(np).setdefault("row_stack", lambda arrays: np.vstack(arrays))
