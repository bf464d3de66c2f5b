"""Makes ready-made offsets to experiment with.

Each function takes the input's size and the window's arguments, as `deform_conv2d` does, and returns float32
offsets (1, 2 * kh * kw, Ho, Wo). Angles are in degrees, and turn clockwise as an image is shown.
"""

import numpy as np

from numbadcn.core.arrays import Array, to_host
from numbadcn.core.geometry import Padding, PerAxis, Window, make_window, per_axis
from numbadcn.viz._grid import as_offset, nearest_pixel, plain_grid

__all__ = ["equirectangular", "from_flow", "rotate_and_scale", "swirl"]


def _as_offset(moves: np.ndarray) -> np.ndarray:
    return as_offset(moves).astype(np.float32, order="C")


def _turned(vectors: np.ndarray, degrees: np.ndarray) -> np.ndarray:
    (y, x), angle = np.moveaxis(vectors, -1, 0), np.radians(degrees)
    return np.stack([y * np.cos(angle) + x * np.sin(angle), x * np.cos(angle) - y * np.sin(angle)], axis=-1)


def _per_output(name: str, value: float | Array, window: Window) -> np.ndarray:
    values = to_host(name, value if hasattr(value, "shape") and not np.isscalar(value) else np.asarray(value))
    if values.shape not in ((), window.out_size):
        raise ValueError(f"{name} has shape {values.shape}; expected a number, or the output's size {window.out_size}")
    return values


def rotate_and_scale(
    input_size: PerAxis,
    kernel_size: PerAxis,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    *,
    angle: float | Array = 0,
    scale: float | Array = 1,
) -> np.ndarray:
    """Return offsets (1, 2 * kh * kw, Ho, Wo) that turn and stretch each window about its own centre.

    Args:
        input_size: (H, W) of the layer's input.
        kernel_size: (kh, kw), or an int for a square. `stride`, `padding` and `dilation` are as in `deform_conv2d`.
        angle: The turn in degrees, clockwise. It is a number or a map (Ho, Wo).
        scale: The factor on each window's size. It is a number or a map (Ho, Wo).

    Examples:
        >>> offset = nd.viz.fields.rotate_and_scale((8, 8), kernel_size=3, padding=1, scale=2)
        >>> offset.shape, offset[0, :2, 4, 4]  # the top left tap moves one pixel up and one to the left
        ((1, 18, 8, 8), array([-1., -1.], dtype=float32))
    """
    window = make_window(per_axis("input_size", input_size, 2), kernel_size, stride, padding, dilation)
    grid = plain_grid(window)
    arms = grid - grid.mean(axis=0)
    turned = _turned(arms, _per_output("angle", angle, window)) * _per_output("scale", scale, window)[..., None]
    return _as_offset((turned - arms)[None])


def swirl(
    input_size: PerAxis,
    kernel_size: PerAxis,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    *,
    angle: float = 60,
    radius: float | None = None,
) -> np.ndarray:
    """Return offsets (1, 2 * kh * kw, Ho, Wo) that turn every tap about the image's centre.

    Args:
        input_size: (H, W) of the layer's input.
        kernel_size: (kh, kw), or an int for a square. `stride`, `padding` and `dilation` are as in `deform_conv2d`.
        angle: The turn at the centre, in degrees, clockwise. It fades as exp(-(distance / radius)**2).
        radius: The reach of the swirl in pixels. The default is a third of the shorter side.

    Examples:
        >>> nd.viz.fields.swirl((56, 56), kernel_size=3, padding=1).shape
        (1, 18, 56, 56)
    """
    window = make_window(per_axis("input_size", input_size, 2), kernel_size, stride, padding, dilation)
    radius = min(window.size) / 3 if radius is None else radius
    if not radius > 0:
        raise ValueError(f"radius is {radius}; expected more than 0")
    offset = np.empty((window.taps, 2, *window.out_size), np.float32)
    first = plain_grid(window._replace(kernel=(1, 1)))[0] - np.subtract(window.size, 1) / 2
    for tap, place in enumerate(np.ndindex(window.kernel)):  # a tap at a time, as photographs are large
        arms = (first + np.multiply(place, window.dilation)).astype(np.float32)
        turned = _turned(arms, angle * np.exp(-(arms**2).sum(axis=-1) / radius**2))
        offset[tap] = np.moveaxis(turned - arms, -1, 0)
    return offset.reshape(1, 2 * window.taps, *window.out_size)


def from_flow(
    flow: Array, kernel_size: PerAxis, stride: PerAxis = 1, padding: Padding = 0, dilation: PerAxis = 1
) -> np.ndarray:
    """Return offsets (N, 2 * kh * kw, Ho, Wo) that move each window by the optical flow at its centre.

    Args:
        flow: (N, 2, H, W), (2, H, W) or (H, W, 2). It has the input's size and holds (dx, dy), with x first, as flow
            estimators give it.
        kernel_size: (kh, kw), or an int for a square. `stride`, `padding` and `dilation` are as in `deform_conv2d`.

    Examples:
        >>> flow = np.full((8, 8, 2), (3.0, 0.0))  # three pixels to the right
        >>> nd.viz.fields.from_flow(flow, kernel_size=3, padding=1)[0, :2, 4, 4]  # as (dy, dx)
        array([0., 3.], dtype=float32)
    """
    values = to_host("flow", flow)
    shape = values.shape
    if len(shape) == 3:
        values = (values if shape[0] == 2 else np.moveaxis(values, -1, 0))[None]
    if values.ndim != 4 or values.shape[1] != 2:
        raise ValueError(f"flow has shape {shape}; expected (N, 2, H, W), (2, H, W) or (H, W, 2)")
    window = make_window(per_axis("input_size", values.shape[2:], 2), kernel_size, stride, padding, dilation)
    y, x = np.moveaxis(nearest_pixel(plain_grid(window).mean(axis=0), window.size), -1, 0)
    return _as_offset(np.moveaxis(values[:, ::-1, y, x], 1, -1)[:, None].repeat(window.taps, axis=1))


def equirectangular(
    input_size: PerAxis, kernel_size: PerAxis, stride: PerAxis = 1, padding: Padding = 0, dilation: PerAxis = 1
) -> np.ndarray:
    """Return offsets (1, 2 * kh * kw, Ho, Wo) that make every window of a 360-degree image cover the same angles.

    Each window is laid flat on the sphere. Taps wrap around the sides and over the poles. A tap within half a pixel of
    an edge moves onto that edge.

    Args:
        input_size: (H, W) of the panorama.
        kernel_size: (kh, kw), or an int for a square. `stride`, `padding` and `dilation` are as in `deform_conv2d`.

    Examples:
        >>> nd.viz.fields.equirectangular((16, 32), kernel_size=3, padding=1).shape
        (1, 18, 16, 32)
    """
    window = make_window(per_axis("input_size", input_size, 2), kernel_size, stride, padding, dilation)
    grid, pixel_angle = plain_grid(window), np.array([np.pi, 2 * np.pi]) / window.size
    centres = grid.mean(axis=0)
    south, east = np.moveaxis((grid - centres) * np.tan(np.minimum(pixel_angle, 1)), -1, 0)
    polar, longitude = np.moveaxis((centres + 0.5) * pixel_angle, -1, 0)
    # The tap on the tangent plane, along the sphere's axis and away from it on the centre's meridian.
    up, out = np.cos(polar) - south * np.sin(polar), np.sin(polar) + south * np.cos(polar)
    angles = np.arctan2(np.hypot(out, east), up), (longitude + np.arctan2(east, out)) % (2 * np.pi)
    points = np.clip(np.stack(angles, axis=-1) / pixel_angle - 0.5, 0, np.subtract(window.size, 1))
    return _as_offset((points - grid)[None])
