"""Plans each way to run a convolution's forward pass, and chooses among them."""
