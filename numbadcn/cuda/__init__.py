"""The GPU backend.

A pure function in `plans` turns a problem into a `Program`: a list of launches. `runtime` runs it on a GPU and
`emulator` on a CPU. Only `kernels`, and the compiler when its cache is cold, import Numba.
"""
