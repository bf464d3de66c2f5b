"""Defines the values that plans and kernels share: compile-time configuration, and run-time arguments."""
