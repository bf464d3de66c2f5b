"""The views of volumes, ragged batches, DCNv3 and DCNv4 show where those operations really read."""

import numpy as np
import pytest
from matplotlib.figure import Figure

import numbadcn as nd
from numbadcn import viz
from tests.ops.test_dcnv3 import operands
from tests.ops.test_deform3d import ragged, volume


@pytest.mark.parametrize("version", [3, 4])
def test_a_dcn_layer_reads_where_the_operation_does(version):
    options = {
        "kernel_size": (3, 5),
        "stride": (2, 1),
        "padding": 2,
        "offset_scale": 1.5,
        "remove_center": True,
        "softmax": True,
    }
    operation, arguments = operands(version, size=(5, 4), **options)
    expected, image = operation(**arguments), arguments.pop("input")
    layer = getattr(viz, f"dcnv{version}_layer")(**arguments)
    found = nd.deform_conv2d(
        np.moveaxis(image, 3, 1), layer.offset, np.ones((8, 1, 3, 5)), None, (2, 1), 2, 1, layer.mask
    )
    np.testing.assert_allclose(np.moveaxis(found, 1, 3), expected, atol=1e-5)
    assert (layer.points()[:, :, 7] == viz.sampling_points(0 * layer.offset, (3, 5), (2, 1), 2)[:, :, 7]).all()


def test_a_ragged_layer_reads_where_the_operation_does():
    arguments = ragged(kernel=(2, 3), stride=2)
    layer = viz.ragged_layer(arguments["offset"], (2, 3), 2, mask=arguments["mask"], item=1, input_size=(9, 3))
    plain = layer.points() - np.moveaxis(arguments["offset"][1].reshape(6, 2, 5, 2), 1, -1)
    np.testing.assert_allclose(plain[0, 0, [0, 5], 1, 1], [(1, 1), (2, 3)], atol=1e-6)
    np.testing.assert_array_equal(layer.mask[0], arguments["mask"][1])


@pytest.mark.parametrize("axes", ["zyx", "yx", "z"])
def test_a_volumes_points_are_where_the_operation_reads(axes):
    """Trilinear samples of the coordinates are the coordinates."""
    geometry = {"stride": (1, 2, 1), "padding": 0, "axes": axes}
    offset = volume(size=(5, 6, 6), kernel=(2, 1, 2), sigma=0.2, **geometry)["offset"]
    view, pick = viz.Volume(offset, (2, 1, 2), **geometry, input_size=(5, 6, 6)), np.zeros((3, 1, 2, 1, 2))
    pick[:, 0, 1, 0, 0] = 1
    read = nd.deform_conv3d(np.indices((5, 6, 6), float)[None], offset, pick, **geometry)
    np.testing.assert_allclose(
        view.points()[0, 0, 2, 1:3, 1:, 1:4], np.moveaxis(read[0], 0, -1)[1:3, 1:, 1:4], atol=1e-6
    )
    np.testing.assert_array_equal(view.slice(1).points().reshape(1, 1, 4, 3, 5, 2), view.points()[:, :, :, 1, ..., 1:])
    drawn = view.plot_taps((1, 2, 3), ax=Figure().add_subplot(projection="3d"))
    np.testing.assert_allclose(np.transpose(drawn._offsets3d), view.points()[0, 0, :, 1, 2, 3, ::-1], atol=1e-6)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: viz.Volume(np.zeros((1, 3, 2, 2)), 1), "offset has shape"),
        (lambda: viz.Volume(np.zeros((1, 3, 2, 2, 2)), 1).slice(2), "plane is 2"),
        (lambda: viz.Volume(np.zeros((1, 3, 2, 2, 2)), 1).plot_taps((0, 0, 2)), "voxel is 2"),
        (lambda: viz.dcnv4_layer(np.zeros((1, 2, 2, 30)), 3), "offset_mask has shape"),
        (lambda: viz.ragged_layer(ragged()["offset"], 3, item=4), "item is 4"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_record_finds_the_whole_family(torch):
    ours = pytest.importorskip("numbadcn.torch")

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.three, self.four = ours.DCNv3(4, groups=2), ours.DCNv4(4, stride=2, groups=1)
            self.video, self.mover, self.crops = (
                ours.DeformConv3d(1, 1, 1),
                ours.VarConv2d(4, 2, 1),
                ours.VarConv2d(4, 2, 1),
            )

        def forward(self, tokens):
            images = self.four(self.three(tokens)).movedim(3, 1)
            self.video(images[:, None], torch.zeros(1, 3, *images.shape[1:]))
            batch = nd.Ragged.from_list([images[0], images[0, :, :0], images[0, :, :2]])
            return self.crops(batch, self.mover(batch))

    layers = viz.record(Model(), torch.randn(1, 6, 8, 4))
    assert [(layer.name, layer.input_size) for layer in layers] == [
        ("three", (6, 8)),
        ("four", (6, 8)),
        ("video (plane 2)", (3, 4)),
        ("crops (item 0)", (3, 4)),
        ("crops (item 2)", (2, 4)),
    ]
