"""Runs the GPU kernels' own source on a CPU, with each PTX instruction replaced by its twin.

It checks indices, bounds, alignment and the order of copies and barriers. It cannot show timing or a
missing fence, and it takes about a second for a block of the fused kernel.
"""

from numbadcn.cuda.emulator.launcher import launch, run

__all__ = ["launch", "run"]
