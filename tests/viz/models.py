"""Small PyTorch models for the views' tests."""

import pytest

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
