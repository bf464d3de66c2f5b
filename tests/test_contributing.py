"""The worked example of CONTRIBUTING.md, against SciPy and against differences."""

import functools
import re
from pathlib import Path

import numpy as np
from scipy import ndimage

from tests.cases import assert_close

EXAMPLE = {}
exec(
    re.search("```python(.*?)```", (Path(__file__).parents[1] / "CONTRIBUTING.md").read_text("utf-8"), re.S)[1], EXAMPLE
)


def with_scipy(input, points, mask):
    sample = functools.partial(ndimage.map_coordinates, order=1, mode="grid-constant")
    coordinates = np.moveaxis(points[0].reshape(*mask.shape[1:], 2), -1, 0)[::-1]
    return np.stack([(sample(plane, coordinates) * mask).sum(-1) for plane in np.moveaxis(input[0], -1, 0)], -1)


def test_sampling_at_given_points(mover):
    random = np.random.default_rng(0)
    given = {"input": random.normal(size=(1, 5, 6, 4)), "points": random.uniform(-2, 7, (1, 2, 7, 6))}
    given["mask"], grad = random.random((1, 2, 7, 3)), random.normal(size=(1, 2, 7, 4))
    assert_close(mover(EXAMPLE["sample_at"], **given), with_scipy(**given))

    found = mover(EXAMPLE["sample_at_backward"], grad_output=grad, **given)
    for name, gradient in zip(given, (found.input, found.offset, found.mask), strict=True):
        step = 1e-7 * random.normal(size=gradient.shape)
        after, before = (with_scipy(**given | {name: given[name] + each}) for each in (step, -step))
        np.testing.assert_allclose((gradient * step).sum(), (grad * (after - before)).sum() / 2, 1e-6)
