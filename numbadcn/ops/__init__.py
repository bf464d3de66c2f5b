"""The public operations. Each checks its arguments, picks a backend and calls it."""
