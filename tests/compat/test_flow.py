"""The stand-ins for correlation and splatting, against their definitions in PyTorch's own operations."""

import importlib
import itertools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

torch = pytest.importorskip("torch")
compat, functional = pytest.importorskip("numbadcn.compat"), torch.nn.functional

from numbadcn.compat._stand_ins import STAND_INS  # noqa: E402
from tests.torch.test_convert import our_calls  # noqa: E402
from tests.torch.test_tensors import everywhere  # noqa: E402


def leaves(device, *shapes):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=torch.float64).to(device).requires_grad_() for shape in shapes]


def with_gradients(result, given):
    return result, *torch.autograd.grad(result.sin().sum(), given)


def by_shifting(first, second, kernel=1, patch=1, stride=1, padding=0, dilation=1, gap=1):
    """Multiply by each shifted map, and sum with a convolution of ones."""
    patch, gap, ones = *(np.broadcast_to(each, 2) for each in (patch, gap)), np.broadcast_to(kernel, 2)
    (height, width), padded, costs = first.shape[2:], functional.pad(second, (20,) * 4), []
    for index in np.ndindex(*patch):
        y, x = 20 + (index - (patch - 1) // 2) * gap
        product = first * padded[..., y : y + height, x : x + width]
        costs.append(
            functional.conv2d(product, first.new_ones(1, first.shape[1], *ones), None, stride, padding, dilation)
        )
    return torch.cat(costs, 1).unflatten(1, patch.tolist())


@everywhere
@pytest.mark.parametrize(
    "options",
    [(), (1, 9), (1, (4, 3), 2, 0, 1, 2), (1, 3, (2, 3), (1, 0)), ((3, 2), (2, 5), (1, 2), (2, 1), (2, 1), (1, 3))],
    ids=str,
)
def test_the_spatial_correlation_sampler(device, options):
    module, given = STAND_INS["spatial_correlation_sampler"], leaves(device, *[(2, 3, 7, 8)] * 2)
    expected = with_gradients(by_shifting(*given, *options), given)
    for found in (
        module["spatial_correlation_sample"](*given, *options),
        module["SpatialCorrelationSampler"](*options)(*given),
    ):
        assert found.is_contiguous()
        torch.testing.assert_close(with_gradients(found, given), expected)


def mmcvs_correlation():
    compat.install()
    given, layer = leaves("cpu", *[(2, 3, 7, 8)] * 2), importlib.import_module("mmcv.ops").Correlation(3, 2, 2, 1, 1, 2)
    expected = by_shifting(*given, 3, 5, 2, 1, 1, 2)
    torch.testing.assert_close(with_gradients(layer(*given), given), with_gradients(expected, given))


def run_alone(code):
    done = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, cwd=Path(__file__).parents[2], check=False
    )
    assert not done.returncode, done.stderr[-3000:]


@pytest.mark.slow
def test_mmcvs_own_layer_trains():
    if not importlib.util.find_spec("mmcv"):
        pytest.skip("needs mmcv")
    run_alone("from tests.compat.test_flow import mmcvs_correlation; mmcvs_correlation()")


@everywhere
def test_rafts_extension(device):
    first, second, coords = leaves(device, (2, 3, 4, 6), (2, 5, 7, 6), (2, 2, 3, 4, 2))
    coords, module, costs = 2 * coords.detach() + 2, STAND_INS["alt_cuda_corr"], []
    for tap, x, y in itertools.product(range(2), range(-2, 3), range(-2, 3)):
        grid = (coords[:, tap] + coords.new_tensor([x, y])) / coords.new_tensor([3, 2]) - 1
        samples = functional.grid_sample(second.movedim(3, 1), grid, align_corners=True)
        costs.append((samples * first.movedim(3, 1)).sum(1))
    expected, *gradients = with_gradients(torch.stack(costs, 1).unflatten(1, (2, 25)), [first, second])
    torch.testing.assert_close(module["forward"](first, second, coords, 2), [expected])
    torch.testing.assert_close(module["backward"](first, second, coords, expected.cos(), 2), [*gradients, 0 * coords])


def splatted(values, flow):
    """Weigh every pair of a source and a target pixel."""
    y, x = (torch.arange(side, device=flow.device) for side in flow.shape[2:])
    pairs = (flow[:, 1] + y[:, None], y), (flow[:, 0] + x, x)
    down, across = ((1 - (landing[..., None] - pixels).abs()).relu() for landing, pixels in pairs)
    return torch.einsum("ncij,nijy,nijx->ncyx", values, down, across)


@everywhere
@pytest.mark.parametrize("mode", ["sum", "avg", "linear", "soft", "soft-addeps", "avg-zeroeps", "linear-clipeps"])
def test_softsplat(device, mode):
    image, flow, metric = given = leaves(device, (2, 3, 4, 5), (2, 2, 4, 5), (2, 1, 4, 5))
    weights = {"linear": metric, "soft": metric.exp()}.get(mode.partition("-")[0])
    found = compat.softsplat(image, 2 * flow, None if weights is None else metric, mode)
    given, weights = (given[:2], torch.ones_like(metric)) if weights is None else (given, weights)
    expected, totals = splatted(image * weights, 2 * flow), splatted(weights, 2 * flow)
    assert (totals == 0).any()
    divisors = {"sum": 1, "avg-zeroeps": totals + (totals == 0), "linear-clipeps": totals.clamp(1e-7)}
    expected = expected / divisors.get(mode, totals + 1e-7)
    torch.testing.assert_close(with_gradients(found, given), with_gradients(expected, given))


def test_softsplat_drops_a_flow_that_is_not_finite():
    image, flow = given = leaves("cpu", (1, 2, 3, 4), (1, 2, 3, 4))
    wild, far = flow.clone(), flow.clone()
    wild[0, 0, 1, :3], far[0, 0, 1, :3] = torch.tensor([np.nan, np.inf, -np.inf]), 50
    torch.testing.assert_close(
        *(with_gradients(compat.softsplat(image, each, None, "avg"), given) for each in (wild, far))
    )


def test_softsplat_divides_in_float32():
    image, flow = torch.ones(1, 1, 2, 2).half(), torch.ones(1, 2, 2, 2).half()
    assert compat.softsplat(image, flow, None, "avg").tolist() == [[[[0, 0], [0, 1]]]]
    with torch.autocast("cpu"):
        assert compat.softsplat(image, flow, None, "avg").dtype == torch.float32


@pytest.mark.parametrize(
    ("flow", "metric", "mode", "message"),
    [
        (2, None, "max", "strMode is 'max'"),
        (2, None, "avg-eps", "strMode is 'avg-eps'"),
        (3, None, "sum", r"tenFlow has shape \(1, 3, 2, 2\); expected \(1, 2, 2, 2\)"),
        (2, None, "soft", r"tenMetric is None; expected \(1, 1, 2, 2\)"),
        (2, 1, "avg", "tenMetric has shape .* expected None for 'avg'"),
    ],
)
def test_softsplat_refuses_bad_arguments(flow, metric, mode, message):
    with pytest.raises(ValueError, match=message):
        compat.softsplat(*(each and torch.ones(1, each, 2, 2) for each in (3, flow, metric)), mode)


def test_maps_of_two_shapes_are_refused():
    with pytest.raises(ValueError, match="input1 has shape"):
        compat.SpatialCorrelationSampler()(torch.ones(1, 1, 2, 2), torch.ones(1, 1, 2, 3))


@everywhere
def test_install_replaces_grid_sample_only_when_asked(device):
    early, given = functional.grid_sample, leaves(device, (2, 3, 4, 5), (2, 3, 2, 2))
    options = "bicubic", "reflection", True
    expected = with_gradients(early(*given, *options), given)
    try:
        compat.install(torchvision=False)
        assert not our_calls(early, *given, *options)
        compat.install(torchvision=False, grid_sample=True)
        assert our_calls(early, *given, *options) == 1
        torch.testing.assert_close(with_gradients(early(*given, *options), given), expected)
        compiled = torch.compile(lambda *given: early(*given, *options), fullgraph=True, backend="aot_eager")
        torch.testing.assert_close(with_gradients(compiled(*given), given), expected)
        assert importlib.import_module("alt_cuda_corr").forward
    finally:
        compat.uninstall()
    assert not our_calls(early, *given, *options)


@pytest.mark.slow
@pytest.mark.parametrize("first", ["torch", "numbadcn.torch"])
def test_a_new_process_has_our_grid_sample_too(first):
    child = (
        f"import {first}, torch; image = torch.ones(1, 1, 2, requires_grad=True)\n"  # PyTorch's own takes no signal
        "torch.nn.functional.grid_sample(image, torch.zeros(1, 1, 1), align_corners=True)"
    )
    run_alone(
        "import subprocess, sys, numbadcn.compat; numbadcn.compat.install(grid_sample=True)\n"
        f"subprocess.run([sys.executable, '-c', {child!r}], check=True)"
    )
