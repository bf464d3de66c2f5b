"""A long session: memory that runs out, sizes that keep changing, and a fork."""

import gc
import itertools
import multiprocessing
import random
import sys
from unittest import mock

import numpy as np
import pytest

import numbadcn as nd
from numbadcn.ops.calls import new_cache
from numbadcn.ops.declaration import DECLARED
from tests.cases import assert_close, check, exact, layer, random_array
from tests.runners import RUNNERS

ARGUMENTS = layer(channels=8)


def huge(expand, arguments):
    """Operands of a few bytes, whose result would take petabytes."""
    sizes = {name: (2**20, arguments[name].shape[1], 2**13, 2**13) for name in ("input", "offset", "mask")}
    return arguments | {name: expand(arguments[name][:1, :, :1, :1], size) for name, size in sizes.items()}


def test_a_refused_allocation_on_the_host_then_a_working_call():
    with pytest.raises(MemoryError):
        nd.deform_conv2d(**huge(np.broadcast_to, ARGUMENTS))
    check(RUNNERS["cpu"], ARGUMENTS)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["cupy", "torch"])
@pytest.mark.parametrize("backward", [False, True])
def test_a_refused_allocation_on_a_gpu_then_a_working_call(name, backward):
    library = pytest.importorskip(name)
    upload = library.asarray if name == "cupy" else lambda array: library.from_numpy(array).cuda()
    given = {key: upload(value) if isinstance(value, np.ndarray) else value for key, value in ARGUMENTS.items()}
    large = huge(library.broadcast_to, given)
    with pytest.raises(MemoryError if name == "cupy" else library.OutOfMemoryError):
        nd.deform_conv2d_backward(large["input"][:, :3], **large) if backward else nd.deform_conv2d(**large)
    assert_close(np.float32(nd.deform_conv2d(**given).tolist()), exact(nd.deform_conv2d, ARGUMENTS))


def changing_calls(call, count, held, remembered=0):
    """What `held` gives after half of `count` calls of new sizes, and after all. Caches fill in the first half.

    Plans differ in size, so both halves end on the same calls, as many as are `remembered`.
    """
    every = list(itertools.product(range(1, 9), range(1, 81), range(1, 81)))
    sizes, found = random.Random(0).sample(every, count + remembered), []
    for half in (sizes[: count // 2], sizes[count // 2 : count]):
        for size in half + sizes[count:]:
            call(*size)
        gc.collect()
        found.append((sys.getallocatedblocks(), held()))
    (early_blocks, early), (late_blocks, late) = found
    assert late_blocks - early_blocks < count // 2, "an object for each call"
    return early, late


@pytest.mark.slow
def test_changing_sizes_on_the_cpu_hold_no_more_memory_or_kernels():
    from numbadcn.cpu.forward import tiles

    image, offset, weight = random_array(8, 4, 80, 80), random_array(8, 2, 80, 80), random_array(4, 4, 1, 1)

    def call(batch, height, width):
        nd.deform_conv2d(image[:batch, :, :height, :width], offset[:batch, :, :height, :width], weight)

    early, late = changing_calls(call, 20_000, lambda: len(tiles._convolve._builds))
    assert early == late


@pytest.mark.gpu
@pytest.mark.slow
def test_changing_sizes_on_a_gpu_hold_no_more_memory_or_kernels(torch):
    import numbadcn.torch
    from numbadcn.cuda.runtime import driver

    weight = torch.randn(64, 64, 3, 3, device="cuda", dtype=torch.float16, requires_grad=True)

    def call(batch, *size):
        image, offset = (weight.new_zeros(batch, each, *size).requires_grad_() for each in (64, 18))
        result = numbadcn.torch.deform_conv2d(image, offset, weight, padding=1)
        torch.autograd.grad(result, (image, offset, weight), result)

    def held():
        return torch.cuda.memory_allocated(), len(driver.gpu(0)._kernels)

    call(8, 1, 1)  # a result of one pixel is also channels-last, whose kernels are others, and is seldom drawn
    early, late = changing_calls(call, 10_000, held, DECLARED[nd.deform_conv2d].cache.cache_info().maxsize // 2)
    assert early == late


def test_only_the_least_recent_call_is_forgotten(monkeypatch):
    declaration, were_new = DECLARED[nd.max_pool2d], []
    monkeypatch.setattr(declaration, "cache", new_cache(3))
    monkeypatch.setattr(declaration, "check", check := mock.Mock(wraps=declaration.check))
    for size in (1, 2, 3, 1, 4, 3, 1, 4, 2):
        check.reset_mock()
        assert nd.max_pool2d(np.ones((1, 1, 1, size)), 1, backend="reference").size == size
        were_new += [size] * check.called
    assert were_new == [1, 2, 3, 4, 2]


@pytest.mark.gpu
def test_a_layer_that_has_run_as_a_graph_gives_its_memory_back(torch):
    image = torch.ones(1, 64, 8, 8, device="cuda", dtype=torch.float16)
    gc.collect()
    before = torch.cuda.memory_allocated()
    network = nd.layers.Sequential(*(nd.layers.Conv2d(random_array(64, 64, 3, 3) / 24, padding=1) for _ in range(4)))
    first = network(image).cpu()
    assert all(torch.equal(network(image).cpu(), first) for _ in range(5))
    del network
    gc.collect()
    assert torch.cuda.memory_allocated() <= before


def test_a_repeated_call_on_host_arrays_asks_for_the_gpu_again():
    """A forked child has its parent's prepared calls, and no GPU."""
    pytest.importorskip("cuda.bindings")
    from numbadcn.cuda.runtime import driver

    for reason in ("at first", "after a fork"):
        with (
            mock.patch.object(driver, "gpu", side_effect=RuntimeError(reason)),
            pytest.raises(RuntimeError, match=reason),
        ):
            nd.deform_conv2d(**ARGUMENTS, backend="cuda")


def _in_a_child():
    with pytest.raises(RuntimeError, match="fork"):
        nd.deform_conv2d(**ARGUMENTS, backend="cuda")
    check(RUNNERS["cpu"], ARGUMENTS)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_forked_after_a_gpu_call_is_told_why_it_has_no_gpu(cupy):
    nd.deform_conv2d(**ARGUMENTS, backend="cuda")
    child = multiprocessing.get_context("fork").Process(target=_in_a_child, daemon=True)
    child.start()
    child.join(100)
    assert child.exitcode == 0
    assert_close(nd.deform_conv2d(**ARGUMENTS, backend="cuda"), exact(nd.deform_conv2d, ARGUMENTS))
