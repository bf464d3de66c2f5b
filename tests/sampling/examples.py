"""Rules as a user would write them, of every width and kind."""

import numpy as np

import numbadcn as nd


@nd.interpolation
def cosine(t):
    return 0.5 + 0.5 * np.cos(np.pi * t)


@nd.interpolation(width=4, normalize=True)
def lanczos(t):
    return np.sinc(t) * np.sinc(t / 2)


@nd.interpolation(width=3)
def quadratic(t):
    return np.where(np.abs(t) < 0.5, 0.75 - t**2, 0.5 * (np.abs(t) - 1.5) ** 2)


@nd.interpolation(slope=nd.interpolation("linear").slope)
def straight_through(t):
    return (t >= -0.5) & (t < 0.5)


def gaussian(width, **options):
    return nd.interpolation(lambda t: np.exp(-8 * (t / width) ** 2), width=width, **options)


@nd.border
def wrap_right(index, size):
    return np.where(index >= size, index % size, index)


RULES = {
    "nearest": {"interpolation": "nearest", "border": "zeros"},
    "linear, symmetric": {"interpolation": "linear", "border": "symmetric"},
    "cosine, circular": {"interpolation": cosine, "border": "circular"},
    "straight through": {"interpolation": straight_through, "border": "replicate"},
    "cubic": {"interpolation": "cubic", "border": "zeros"},
    "cubic, reflect": {"interpolation": "cubic", "border": "reflect"},
    "lanczos": {"interpolation": lanczos, "border": wrap_right},
    "quadratic": {"interpolation": quadratic, "border": "replicate"},
    "by axis": {"interpolation": (gaussian(5), "nearest"), "border": ("zeros", "circular")},
    "widest": {"interpolation": gaussian(8, normalize=True), "border": "symmetric"},
}

# These two have a parameter.
tempered = nd.interpolation(lambda t, heat: np.exp(-np.abs(t) / heat), normalize=True)
bump = nd.interpolation(lambda t, gain: gain * np.cos(t) / (1 + gain * t * t), width=3)
