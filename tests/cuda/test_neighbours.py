"""Nothing that numbadcn does unasked breaks another use of CUDA in the same process."""

import contextlib
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import numbadcn as nd
from numbadcn.ops import declaration

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu


def trainer(dtype):
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(nd.torch.DCN(32, 32, 3, padding=1) for _ in range(4))).to("cuda", dtype)
    image = torch.randn(2, 32, 24, 24, device="cuda", dtype=dtype, requires_grad=True)
    return lambda: torch.autograd.grad(model(image).square().sum(), image)[0]


@contextlib.contextmanager
def meanwhile(work):
    """Call `work` again and again on another thread, and raise what it raised."""
    stop = threading.Event()

    def loop():
        while not stop.is_set():
            work()

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(loop)
        try:
            yield
        finally:
            stop.set()
        running.result()


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_training_while_another_thread_waits_for_the_device(dtype):
    step = trainer(dtype)
    expected = step().cpu()
    with meanwhile(torch.cuda.synchronize):
        for _ in range(60):
            torch.testing.assert_close(step().cpu(), expected, rtol=0.02, atol=0.02 * expected.abs().max().item())


def test_our_graphs_can_be_collected_inside_the_callers_capture():
    gpu, step = nd.core.waiting.imported("numbadcn.cuda.runtime.driver").gpu(0), trainer(torch.float16)
    for _ in range(12):
        step()
    gc.collect()  # other tests leave memory that is in no pool, and to free that would spoil any capture
    values = torch.zeros(3, device="cuda")
    captured = [nd.layers.MaxPool2d(2).capture(torch.ones(1, 1, 4, 4, device="cuda"))]
    assert any(isinstance(each, list) for each in gpu._recent.values())
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        gpu._recent.clear(), captured.clear(), gc.collect()
        values += 1
    graph.replay()
    assert values.tolist() == [1, 1, 1]


def test_calls_while_another_thread_captures():
    """The calls load a kernel and build graphs. Their memory is in PyTorch's pool, as a capture forbids more."""
    image, weight = torch.ones(1, 24, 9, 9, device="cuda"), torch.ones(5, 24, 3, 3, device="cuda")
    offset, values = torch.zeros(1, 18, 9, 9, device="cuda"), torch.zeros(3, device="cuda")
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        _ = [torch.empty(size, device="cuda") for size in (2**8, 2**24)]
    del _

    def calls():
        with torch.cuda.stream(stream):
            return nd.deform_conv2d(image, offset, weight, padding=1, border="circular")

    graph = torch.cuda.CUDAGraph()
    with ThreadPoolExecutor(1) as pool, torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        values += 1
        results = [pool.submit(lambda: len(calls())).result() for _ in range(6)]
        graph.capture_end()
    graph.replay()
    torch.cuda.synchronize()
    assert (values.tolist(), results) == ([1, 1, 1], [1] * 6)
    with torch.cuda.stream(stream):
        assert calls().unique().tolist() == [216]


def test_old_kernels_are_unloaded_but_not_those_in_the_callers_graph(monkeypatch):
    driver = nd.core.waiting.imported("numbadcn.cuda.runtime.driver")
    monkeypatch.setattr(driver, "_MOST_KERNELS", 1)
    image = torch.arange(16.0, device="cuda").view(1, 1, 4, 4)
    nd.avg_pool2d(image, 2)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        means = nd.avg_pool2d(image, 2)
    unloaded, unload = [], driver.driver.cuModuleUnload
    monkeypatch.setattr(driver.driver, "cuModuleUnload", lambda module: unloaded.append(unload(module)))
    for dtype in (torch.float16, torch.float64, torch.bfloat16):
        declaration._PREPARED.cache_clear(), gc.collect()
        assert nd.max_pool2d(image.to(dtype), 4).item() == 15
    graph.replay()
    assert unloaded
    assert means.flatten().tolist() == [2.5, 4.5, 10.5, 12.5]
