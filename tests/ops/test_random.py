"""Seeded random problems against the reference. `pytest -m '' tests/ops/test_random.py` runs 2,000 on each backend."""

import pytest

from tests.problems import SIZES_A_LAYER, check_problem, problem
from tests.runners import RUNNERS, OnGpu


def layers(usual, *marks):
    """Each is the first of its seeds. Those past the `usual` number are large."""
    return [
        pytest.param(SIZES_A_LAYER * number, marks=[*marks, *[pytest.mark.large] * (number >= usual)])
        for number in range(2000 // SIZES_A_LAYER)
    ]


def check_on_its_path(runner_for, problem):
    try:
        check_problem(runner_for(problem.path), problem)
    except (ValueError, pytest.skip.Exception) as error:
        if isinstance(error, ValueError) and not str(error).startswith("path is"):
            raise
        check_problem(runner_for(None), problem)


@pytest.mark.parametrize("first", layers(23, pytest.mark.slow))
def test_on_the_cpu(first):
    for seed in range(first, first + SIZES_A_LAYER):
        check_problem(RUNNERS["cpu"], problem(seed))


@pytest.mark.parametrize("first", layers(23, pytest.mark.gpu))
def test_on_a_gpu_between_guards(first):
    for seed in range(first, first + SIZES_A_LAYER):
        check_on_its_path(lambda path: OnGpu(path, guard_bytes=1024), problem(seed))


@pytest.mark.parametrize("first", layers(0, pytest.mark.gpu)[:46])
def test_for_the_sanitizer(first):
    """It would take guards for part of the arrays."""
    check_on_its_path(OnGpu, problem(first, scale=0.2))
