"""Holds the views that run a model. PyTorch is imported only once a model is given."""
