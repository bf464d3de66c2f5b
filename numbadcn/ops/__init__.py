"""Holds the operations. `declaration` has the machinery, with which the file of each family declares it."""
