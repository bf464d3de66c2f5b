"""The CPU backend: gather columns into a cache-sized tile, and multiply them with vector instructions.

Kernels take addresses and byte strides, so one compiled kernel serves every layout and operand type.
"""
