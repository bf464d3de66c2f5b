"""PTX instructions that numba.cuda lacks, each with its Python twin for the emulator."""
