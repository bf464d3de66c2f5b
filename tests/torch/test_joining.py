"""A converted layer and its predictor are one call on a GPU, wherever a trace proves that to change nothing."""

import copy
import gc
import pickle
import weakref

import pytest

import numbadcn as nd
from tests.torch import test_predicted
from tests.torch.test_predicted import assert_all_close, coarse, is_joined, with_gradients

torch, ops = pytest.importorskip("torch"), pytest.importorskip("torchvision.ops")
nn, F, convert = torch.nn, torch.nn.functional, nd.torch.convert
device, LIMIT, SEEN = test_predicted.device, None, []


def cut(predicted):
    first, second, logits = torch.chunk(predicted, 3, dim=1)
    return torch.cat((first, second), dim=1), torch.sigmoid(logits)


class Usual(nn.Module):
    def __init__(self, filters=27, **options):
        super().__init__()
        self.predictor, self.deform = (
            nn.Conv2d(4, filters, 3, **{"padding": 1} | options),
            ops.DeformConv2d(4, 4, 3, 1, 1),
        )
        self.scale, self.squash = 1, nn.Sigmoid()

    def forward(self, x):
        offset, mask = cut(self.predictor(x))
        return self.deform(x, offset, mask)


def layer_with(forward, **options):
    return type("Layer", (Usual,), {"forward": forward})(**options)


def shaken(layer):
    with torch.no_grad():
        for each in layer.parameters():
            each.random_(-2, 3).div_(16).add_(1 / 64 * (each.dim() == 1))
    return layer


def has_joined_node(result):
    nodes = [result.grad_fn]
    for node in nodes:
        nodes += [each for each, _ in node.next_functions if each and each not in nodes]
    return any(type(node).__name__.startswith("predicted_conv") for node in nodes)


def traces_to_one_call(layer):
    return type(convert(layer)).__module__ == "numbadcn.torch.conversion.joining"


def check(layer, device, change=lambda layer: None):
    """Compare a converted layer with the same one on torchvision's operator, after a `change` to both."""
    theirs, image = copy.deepcopy(shaken(layer)).double(), coarse(1, 4, 3, 3)
    convert(layer).to(device)
    change(layer), change(theirs)
    found = with_gradients(layer, layer, image.to(device))
    assert has_joined_node(found[0])
    assert_all_close(found, with_gradients(theirs, theirs, image.double()), "float32")


class Subclass(ops.DeformConv2d):
    def __init__(self):
        super().__init__(4, 4, 3, padding=1, bias=False)
        self.offsets = nn.Conv2d(4, 18, 3, padding=1)

    def forward(self, x):
        return super().forward(x, self.offsets(x))


class TwoPredictors(nn.Module):
    def __init__(self):
        super().__init__()
        self.offsets, self.logits, self.plain = (nn.Conv2d(4, count, 3, padding=1) for count in (18, 9, 4))

    def forward(self, x):
        offset, mask = self.offsets(x), 2.0 * torch.sigmoid(self.logits(x))
        return ops.deform_conv2d(
            input=x, offset=offset, weight=self.plain.weight, bias=self.plain.bias, padding=1, mask=mask
        )


class Normed(ops.DeformConv2d):
    def forward(self, x, offset, mask):
        if x.numel() == 0:
            return x
        return F.leaky_relu(ops.deform_conv2d(x, offset, self.weight, self.bias, 1, self.padding, mask=mask))


class Block(Usual):
    def __init__(self):
        super().__init__()
        self.first, self.deform, self.shortcut = nn.Conv2d(4, 4, 1), Normed(4, 4, 3, 1, 1), None

    def forward(self, x):
        out = F.relu_(self.first(x))
        out = self.deform(out, *cut(self.predictor(out)))
        out += x if self.shortcut is None else self.shortcut(x)
        return out.tanh()


@pytest.mark.parametrize("kind", [Usual, Subclass, TwoPredictors, Block])
def test_a_joined_layer_equals_torchvisions(device, kind):
    check(kind(), device)


def by_slices(self, x):
    out = self.predictor(x)
    return self.deform(x, out[:, :18].contiguous(), mask=self.squash(out[:, 18:, ...]) * self.scale)


def by_split(self, x):
    offset, logits = self.predictor(x).split([18, 9], 1)
    return self.deform(x, offset, logits.sigmoid())


def by_narrow(self, x):
    out = self.predictor(x)
    return self.deform(x, torch.narrow(out, -3, 0, 18), F.sigmoid(out.narrow(1, 18, 9)))


@pytest.mark.parametrize("forward", [by_slices, by_split, by_narrow])
def test_each_way_to_cut_is_known(forward):
    assert traces_to_one_call(layer_with(forward))


def between(step):
    """Return a `forward` that passes its input, offset and mask through `step`."""

    def forward(self, x):
        return self.deform(*step(self, x, *cut(self.predictor(x))))

    return forward


def stores(self, x, offset, mask):
    self.last = offset
    return x, offset, mask


def logs(self, x, offset, mask):
    SEEN.append(1)
    return x, offset, mask


def counts(self, x, offset, mask):
    global LIMIT
    LIMIT = None
    return x, offset, mask


def imports(self, x, offset, mask):
    import random

    return x, offset * random.choice([1]), mask


def catches(self, x):
    try:
        return Usual.forward(self, x)
    except RuntimeError:
        return x


def without_gradients(self, x):
    with torch.no_grad():
        moves = cut(self.predictor(x))
    return self.deform(x, *moves)


def returns_offsets(self, x):
    offset, mask = cut(self.predictor(x))
    return self.deform(x, offset, mask), offset


def compares(self, x):
    other = self.squash(x)
    return x if other is None else Usual.forward(self, x)


def skips_when_empty(self, x):
    picked = x[x.flatten(1).sum(1) > 0]
    return x if picked.numel() == 0 else Usual.forward(self, picked)


def swapped_halves(self, x):
    first, second, logits = self.predictor(x).chunk(3, 1)
    return self.deform(x, torch.cat([second, first], 1), logits.sigmoid())


def cropped(self, x):
    out = self.predictor(x)
    return self.deform(x, out[:, :18, :1000], out[:, 18:, :1000].sigmoid())


UNPROVEN = {
    "a clamp": between(lambda self, x, offset, mask: (x, offset.clamp(-1e9, 1e9), mask)),
    "scaled offsets": between(lambda self, x, offset, mask: (x, 2 * offset, mask)),
    "two sigmoids": between(lambda self, x, offset, mask: (x, offset, mask.sigmoid())),
    "detached offsets": between(lambda self, x, offset, mask: (x, offset.detach(), mask)),
    "another input": between(lambda self, x, offset, mask: (x + 0, offset, mask)),
    "a changed input": between(lambda self, x, offset, mask: (x, offset, mask, x.relu_())[:3]),
    "changed offsets": between(lambda self, x, offset, mask: (x, offset, mask, offset.mul_(1))[:3]),
    "a branch on the data": between(lambda self, x, offset, mask: (x, offset, mask if x.sum() < 1e9 else None)),
    "a branch on the mode": between(
        lambda self, x, offset, mask: (x, offset, mask if torch.is_grad_enabled() else None)
    ),
    "a print": between(lambda self, x, offset, mask: (x, offset, mask, print(end=""))[:3]),
    **{each.__name__: between(each) for each in (stores, logs, counts, imports)},
    **{each.__name__: each for each in (catches, without_gradients, returns_offsets, compares, skips_when_empty)},
    **{each.__name__: each for each in (swapped_halves, cropped)},
}


@pytest.mark.parametrize("name", UNPROVEN)
def test_what_is_not_proven_is_left_and_never_run(name):
    assert traces_to_one_call(layer_with(between(lambda self, *given: given)))
    layer = layer_with(UNPROVEN[name])
    assert not traces_to_one_call(layer)
    assert not SEEN and not hasattr(layer, "last")


@pytest.mark.parametrize(
    "options", [{"padding_mode": "reflect"}, {"dilation": 2, "padding": 2}, {"filters": 54, "groups": 2}]
)
def test_a_predictor_that_reads_otherwise_is_left(options):
    assert not traces_to_one_call(Usual(**options))


def limited(self, x):
    offset, mask = cut(self.predictor(x))
    if LIMIT or not self.training:
        offset = offset.clamp(max=0)
    return self.deform(x, offset, mask * self.scale)


def double_output(module, inputs, output):
    return 2 * output


CHANGES = {
    "mode": lambda layer: layer.eval(),
    "predictor's hook": lambda layer: layer.predictor.register_forward_hook(double_output),
    "operation's hook": lambda layer: layer.deform.register_forward_hook(double_output),
    "predictor's class": lambda layer: setattr(layer, "predictor", nn.Sequential(layer.predictor, nn.ReLU())),
    "predictor's forward": lambda layer: setattr(
        layer.predictor, "forward", lambda x, old=layer.predictor.forward: -old(x)
    ),
    "predictor's padding": lambda layer: setattr(layer.predictor, "padding_mode", "replicate"),
    "learned scale": lambda layer: setattr(layer, "scale", nn.Parameter(layer.deform.weight.new_ones(()))),
    "global": lambda layer: globals().update(LIMIT=1),
    "class's forward": lambda layer: setattr(type(layer).__mro__[-4], "forward", swapped_halves),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_later_change_is_followed(name, monkeypatch):
    monkeypatch.setitem(globals(), "LIMIT", None)
    layer = shaken(layer_with(limited))
    theirs, image = copy.deepcopy(layer), coarse(1, 4, 3, 3)
    assert traces_to_one_call(layer)
    CHANGES[name](layer), CHANGES[name](theirs)
    monkeypatch.setattr("numbadcn.torch.conversion.joining.can_run_whole", lambda input: True)
    assert_all_close(with_gradients(layer, layer, image), with_gradients(theirs, theirs, image), "float32")


def test_a_changed_number_is_traced_again(device):
    check(layer_with(limited), device, change=lambda layer: setattr(layer, "scale", 3))


def test_keys_hooks_copies_and_pickles_are_kept(device):
    layer, seen = shaken(Usual()), []
    keys, image = list(layer.state_dict()), coarse(1, 4, 3, 3).to(device)
    copies = copy.deepcopy(convert(layer).to(device)), pickle.loads(pickle.dumps(layer)), convert(layer)
    assert all(type(each) is type(layer) and list(each.state_dict()) == keys for each in copies)
    layer.register_forward_hook(lambda module, inputs, output: seen.append(output))
    assert is_joined(result := layer(image)) and seen[0] is result and isinstance(layer, Usual)


def test_a_trace_keeps_no_layer_alive():
    layer = Usual()
    assert traces_to_one_call(layer)
    references = [weakref.ref(each) for each in (layer, layer.predictor.weight)]
    del layer
    gc.collect()
    assert not any(each() is not None for each in references)


def test_views_and_tracers_see_the_parts(monkeypatch):
    layer, image = convert(shaken(Usual())), coarse(1, 4, 3, 3)
    expected = layer(image)
    monkeypatch.setattr("numbadcn.torch.binding.predicted.get_backend", lambda: "emulator")
    assert len(nd.viz.record(layer, image)) == 1
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="eager")(image), expected)
    assert torch.equal(torch.export.export(layer, (image,)).module()(image), expected)
    assert any(node.target is nd.torch.deform_conv2d for node in torch.fx.symbolic_trace(layer).graph.nodes)
    if hasattr(torch.jit, "script"):
        assert torch.equal(torch.jit.script(layer)(image), expected)


def test_install_joins_the_layers_that_are_built_under_it(device):
    theirs, image, forward = shaken(Block()), coarse(1, 4, 3, 3), Block.forward
    expected = with_gradients(theirs, theirs, image)
    nd.compat.install(quiet=True)
    try:
        (layer := Block()).load_state_dict(theirs.state_dict())
        found = with_gradients(layer.to(device), layer, image.to(device))
    finally:
        nd.compat.uninstall()
    assert has_joined_node(found[0]) and type(layer) is Block and Block.forward is forward
    assert_all_close(found, expected, "float32")
