"""Turns each declared operation into PyTorch's operators, and into a differentiable function."""
