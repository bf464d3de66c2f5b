"""Puts numbadcn's kernels into the layers of other codebases."""
