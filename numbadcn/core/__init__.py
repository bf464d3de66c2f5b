"""Holds what every other part builds on: specs, geometry, ragged batches, settings, files and the array libraries."""
