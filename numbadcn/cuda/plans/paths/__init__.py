"""The ways to run a convolution's forward pass, and the choice among them."""
