"""The operations. `declaration` has the machinery, and each other file declares one family with it."""
