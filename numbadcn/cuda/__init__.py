"""The GPU backend.

A pure function (`deform.plan`) iterations a problem into a `Program`: a list of launches. `driver` runs it
on a GPU and `emulator` on a CPU. Only `kernels/` and a cold `compiler` import Numba.
"""
