"""Provides networks that are built from `numbadcn.layers`."""

from numbadcn.models._inception import (
    InceptionV4,
    inception_a,
    inception_b,
    inception_c,
    inception_v4_random_weights,
    mixed_3a,
    mixed_4a,
    mixed_5a,
    reduction_a,
    reduction_b,
)

__all__ = [
    "InceptionV4",
    "inception_a",
    "inception_b",
    "inception_c",
    "inception_v4_random_weights",
    "mixed_3a",
    "mixed_4a",
    "mixed_5a",
    "reduction_a",
    "reduction_b",
]
