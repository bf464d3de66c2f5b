"""Small PyTorch models for the views' tests."""

import pytest

import numbadcn as nd

torch = pytest.importorskip("torch")
operations = pytest.importorskip("torchvision.ops")


class Theirs(torch.nn.Module):
    """torchvision's layer, with offsets of its own that do not depend on the input."""

    def __init__(self, size=(12, 12), kernel=3, spread=1.0, items=2):
        super().__init__()
        self.dcn = operations.DeformConv2d(2, 2, kernel, padding=kernel // 2)
        self.offset = torch.nn.Parameter(spread * torch.randn(items, 2 * kernel**2, *size))
        self.mask = torch.nn.Parameter(0.5 + torch.rand(items, kernel**2, *size))

    def forward(self, image):
        return self.dcn(image, self.offset, self.mask)


class Model(torch.nn.Module):
    """`run(model, *inputs)`, with named parts."""

    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            self.add_module(name, part)

    def forward(self, *inputs, **named):
        return self.run(self, *inputs, **named)


def is_untouched(model):
    hooked = any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    return not hooked and not torch._C._len_torch_function_stack()


class Seeing(torch.nn.Module):
    """A sampling layer that gives back its input, which it keeps as `seen`."""

    def forward(self, image):
        self.seen, (items, channels, *size) = image.detach(), image.shape
        return operations.deform_conv2d(image, torch.zeros(items, 2, *size), torch.ones(channels, 1, 1, 1))


def ramps(items, height, width):
    """Images whose red says the row, whose green says the column, and whose blue says the item."""
    item, y, x = torch.meshgrid(*map(torch.arange, (items, height, width)), indexing="ij")
    return torch.stack([(y + 0.5) / height, (x + 0.5) / width, (item + 1) / items], 1)


def detector():
    """torchvision's FCOS, which resizes and pads its images, on a backbone that pools them and looks."""
    from torchvision.models.detection import FCOS, anchor_utils, fcos

    backbone = Model(lambda m, x: m.layer(torch.nn.functional.avg_pool2d(x, 2)), layer=Seeing())
    backbone.out_channels = 3
    head = fcos.FCOSHead(3, 1, 2, num_convs=0)
    anchors = anchor_utils.AnchorGenerator(((8,),), ((1.0,),))
    return FCOS(backbone, 2, 60, 100, [0, 0, 0], [1, 1, 1], anchors, head)


def pyramid():
    """Two layers on one image, then two of attention over their maps, then a layer on the larger of those."""
    sizes, generator = [(12, 12), (6, 6)], torch.Generator().manual_seed(0)
    places = [torch.rand(2, 180, 1, 2, 1, 2, generator=generator) for _ in range(2)]

    def run(m, x):
        tokens = torch.cat([each.flatten(2).mT for each in (m.a(x), m.b(x)[..., ::2, 1::2])], 1)
        for locations in places:
            tokens = nd.torch.deform_attention(tokens[:, :, None], sizes, locations, torch.ones(2, 180, 1, 2, 1))
        return m.c(tokens[:, :144].mT.unflatten(2, (12, 12)))

    return Model(run, a=Theirs(kernel=1), b=Theirs(kernel=1), c=Theirs(kernel=1))
