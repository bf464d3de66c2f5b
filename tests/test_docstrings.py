"""The examples in the public docstrings run, and give what they show."""

import doctest
import importlib
import re

import numpy as np
import pytest

import numbadcn as nd
from numbadcn.ops.declaration import DECLARED

PACKAGES = "", ".layers", ".models", ".formats", ".viz", ".viz.fields", ".torch", ".compat"


def examples():
    for package in PACKAGES:
        try:
            module = importlib.import_module(f"numbadcn{package}")
        except ImportError:  # for want of PyTorch
            continue
        for name in module.__all__:
            if ">>>" in (text := getattr(module, name).__doc__):
                yield pytest.param(text, id=f"nd{package}.{name}")


@pytest.mark.parametrize("text", list(examples()))
def test_an_example(text, tmp_path, monkeypatch):
    names = {"np": np, "nd": nd}
    for package in set(re.findall(r"(?<![`\w])(torch|torchvision|onnx)\b", text[text.index(">>>") :])):
        names[package] = pytest.importorskip(package)
    monkeypatch.chdir(tmp_path)
    assert not doctest.DocTestRunner().run(doctest.DocTestParser().get_doctest(text, names, "example", None, 0)).failed


def test_each_operation_has_an_example():
    operations = [name for name in nd.__all__ if getattr(nd, name) in DECLARED and not name.endswith("_backward")]
    assert len(operations) > 20
    assert [name for name in operations if ">>>" not in getattr(nd, name).__doc__] == []
