"""The `torch.nn` modules, and how they keep their settings in a state dict."""
