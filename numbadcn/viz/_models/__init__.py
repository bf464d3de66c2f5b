"""The views that run a model. PyTorch is imported only once one is given."""
