"""Puts our kernels into the layers of other codebases."""
