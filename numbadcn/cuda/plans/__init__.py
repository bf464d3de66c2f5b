"""Pure functions from a problem to a `Program`. Each family of operations has a module with a `plan`."""
