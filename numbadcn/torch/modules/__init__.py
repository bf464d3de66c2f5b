"""Holds the `torch.nn` modules, and the code that keeps their settings in a state dict."""
