"""The CPU backend gathers columns into a cache-sized tile, and multiplies them with vector instructions.

Kernels take addresses and byte strides, so one compiled kernel serves every layout and operand type.
"""
