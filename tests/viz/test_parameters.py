"""The views give each tap the footprint that its own parameter gives it."""

import numpy as np
import pytest
from matplotlib import pyplot

import numbadcn as nd
from numbadcn import viz
from tests.cases import layer, random_array
from tests.sampling.examples import bump
from tests.sampling.test_parameters import arguments_of, keyword, positive

ARGUMENTS = layer("float64", channels=1, filters=1, biased=False) | {"weight": np.ones((1, 1, 3, 3))}


@pytest.mark.parametrize("parameter", [0.7, positive(9, 1, 1, 2), positive(1, 1, 9, 5, 6, 2)], ids=np.shape)
def test_readers_footprints_and_plots(parameter):
    rule, impulse = {"interpolation": "gaussian", "parameter": parameter}, np.zeros((1, 1, 5, 6))
    shown, impulse[..., 0, 5] = viz.Layer(ARGUMENTS["offset"], 3, padding=1, mask=ARGUMENTS["mask"], **rule), 1
    whole, response = (nd.deform_conv2d(**ARGUMENTS | own, **rule)[0, 0] for own in ({}, {"input": impulse}))
    np.testing.assert_allclose(viz.readers(shown, (0, 5)), response, atol=1e-12)
    np.testing.assert_allclose((shown.footprint((1, 4)) * ARGUMENTS["input"]).sum(), whole[1, 4], atol=1e-12)
    assert viz.plot_taps(None, shown, (2, 2), footprint=True).moved.axes.images
    assert viz.summary(shown)
    pyplot.close("all")


def test_a_missing_or_misshapen_parameter():
    for parameter, message in ((None, "parameter is None"), (np.ones(9), "parameter has shape")):
        with pytest.raises(ValueError, match=message):
            viz.Layer(ARGUMENTS["offset"], 3, padding=1, interpolation="gaussian", parameter=parameter)


def recorded(torch, case, shape=None):
    """Return a model of one call, its first operand and its layer. Any weights are ones."""
    name, arguments = arguments_of(case, shape, "float64")
    arguments |= keyword(name, "BUMP") | (
        {"weight": np.ones_like(arguments["weight"])} if "weight" in arguments else {}
    )
    given = {key: torch.tensor(each) if isinstance(each, np.ndarray) else each for key, each in arguments.items()}
    first = "value" if "value" in given else "input"

    class Model(torch.nn.Module):
        def forward(self, input):
            return getattr(nd.torch, name)(**given | {first: input})

    return Model(), given[first].requires_grad_(), viz.record(Model(), given[first].detach())[0]


# For each case: an output of item 0, as an index of the result; then as the layer's, and the input's channel 0.
_FIRST = np.s_[0, 0]
OUTPUTS = {
    "deform_conv2d": ((0, 0, 1, 2), (1, 2), _FIRST),
    "deform_conv1d": ((0, 0, 2), (0, 2), _FIRST),
    "sample": ((0, 0, 1, 2), (1, 2), _FIRST),
    "sample into a volume": ((0, 0, 1, 0, 1), 7, _FIRST),
    "grid_sample": ((0, 0, 1, 2), (1, 2), _FIRST),
    "dcnv3": ((0, 1, 2, 0), (1, 2), np.s_[0, ..., 0]),
    "deform_attention": ((0, 1, 0), 1, np.s_[0, :, 0, 0]),
}


@pytest.mark.parametrize("case", OUTPUTS)
def test_a_recorded_footprint_is_the_calls_gradient(torch, case):
    (model, image, shown), (index, output, channel) = recorded(torch, case), OUTPUTS[case]
    (gradient,) = torch.autograd.grad(model(image)[index], image)
    found = np.concatenate([np.ravel(each) for each in shown.footprint(output, group=0)])
    np.testing.assert_allclose(found, gradient[channel].flatten(), atol=1e-5)


@pytest.mark.parametrize(
    ("case", "shape"),
    [
        *((each, None) for each in ("deform_conv3d", "two axes of a volume", "splat", "correlate", "dcnv4")),
        *(("deform_attention", (2, 1, 1)), ("grid_sample of a volume", (3,)), ("deform_conv_transpose2d", ())),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:.*offsets have run away")
def test_every_kind_of_call_is_shown_and_edited(torch, case, shape):
    model, image, shown = recorded(torch, case, shape)
    assert np.isfinite(shown.footprint((0, 0) if isinstance(shown, viz.Layer) else 0)[0]).all()
    assert viz.explore(np.zeros((8, 8, 3)), shown)._repr_html_()
    with viz.intervene(model, lambda name, offset, mask: (offset, mask)):
        edited = model(image)
    torch.testing.assert_close(edited, model(image))


def test_an_item_of_a_ragged_batch_has_its_own_values():
    offsets, parameter = [random_array(18, 3, 4), random_array(18, 2, 3)], positive(9, 1, 18, 2)
    found = viz.ragged_layer(nd.Ragged.from_list(offsets), 3, item=1, interpolation=bump, parameter=parameter)
    own = parameter[:, 0, 12:].reshape(9, 2, 3, 2)
    expected = viz.Layer(offsets[1][None], 3, padding=1, interpolation=bump, parameter=own)
    np.testing.assert_array_equal(found.footprint((1, 2)), expected.footprint((1, 2)))


def test_a_plane_of_a_volume_has_its_own_values():
    offset, parameter = random_array(1, 8, 3, 4, 5), positive(4, 3, 4, 5, 2)
    found = viz.Volume(offset, (1, 2, 2), axes="yx", interpolation=bump, parameter=parameter).slice(2)
    expected = viz.Layer(offset[:, :, 2], 2, interpolation=bump, parameter=parameter[:, 2])
    np.testing.assert_array_equal(found.footprint((1, 2)), expected.footprint((1, 2)))
