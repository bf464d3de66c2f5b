"""These modules wrap PTX instructions that numba.cuda lacks, each with a Python twin for the emulator."""
