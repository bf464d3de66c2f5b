"""Each public name that a user calls describes its arguments, and has an example that gives what it shows."""

import doctest
import importlib
import inspect
import re

import numpy as np
import pytest
from matplotlib import pyplot

import numbadcn as nd
from numbadcn.ops.declaration import DECLARED

PACKAGES = "", ".layers", ".models", ".formats", ".viz", ".viz.fields", ".torch", ".compat"


# numbadcn makes these, and a user only gets them back or derives from them.
RESULTS = {
    "": {"Border", "Gradients", "Interpolation", "Route"},
    ".layers": {"Graph", "Layer", "Node", "OnnxModel"},
    ".viz": {"Ablation", "Explorer", "LayerSummary", "OffsetWarning", "Queries", "Summary", "Taps", "Trace"},
    ".torch": {"ArgumentError"},
}


def public():
    for package in PACKAGES:
        try:
            module = importlib.import_module(f"numbadcn{package}")
        except ImportError:  # for want of PyTorch
            continue
        for name in module.__all__:
            yield package, name, getattr(module, name)


def called():
    """Yield what a user calls, without the backward functions and the twins, whose docstrings are made for them."""
    for package, name, member in public():
        is_twin = package == ".torch" and getattr(nd, name, None) in DECLARED
        if callable(member) and not (is_twin or name.endswith("_backward") or name in RESULTS.get(package, ())):
            yield pytest.param(package, member, id=f"nd{package}.{name}")


def cited(name, package):
    """Return what a `name` in a docstring of this package stands for, or None."""
    first, *rest = name.split(".")
    if rest and first in ("numbadcn", "torch"):
        found = pytest.importorskip(first)
        for part in rest:
            found = getattr(found, part, None)
        return found
    return getattr(importlib.import_module(f"numbadcn{package}"), name, None) or getattr(nd, name, None)


def described(member, package, seen=()):
    """Return the names that a docstring describes, itself or by saying whose arguments they are."""
    prose = inspect.cleandoc(member.__doc__ or "").partition("Examples:")[0]
    if member.__module__.startswith("torch"):
        return set(re.findall(r"\w+", prose))
    names = set(re.findall(r"^ +(\w+):", prose, re.M)) | set(re.findall(r"\w+", " ".join(prose.split("`")[1::2])))
    for sentence in re.split(r"\.\s", " ".join(prose.split())):
        if re.search(r"\barguments\b|\bas `torch\.", sentence):
            for other in filter(callable, (cited(name, package) for name in re.findall(r"`([\w.]+)`", sentence))):
                if other not in (*seen, member):
                    own = ".torch" if other.__module__ == "numbadcn.torch" else package
                    names |= described(other, own, (*seen, member))
    return names


@pytest.mark.parametrize(("package", "member"), list(called()))
def test_it_has_an_example(package, member):
    assert ">>>" in member.__doc__


@pytest.mark.parametrize(("package", "member"), list(called()))
def test_it_describes_its_arguments(package, member):
    parameters = inspect.signature(member).parameters.values()
    named = {each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}
    assert sorted(named - described(member, package)) == []


@pytest.mark.parametrize(
    "text",
    [pytest.param(each.__doc__, id=f"nd{package}.{name}") for package, name, each in public() if ">>>" in each.__doc__],
)
def test_an_example(text, tmp_path, monkeypatch):
    names = {"np": np, "nd": nd}
    for package in set(re.findall(r"(?<![`\w])(torch|torchvision|onnx)\b", text[text.index(">>>") :])):
        names[package] = pytest.importorskip(package)
    monkeypatch.chdir(tmp_path)
    result = doctest.DocTestRunner().run(doctest.DocTestParser().get_doctest(text, names, "example", None, 0))
    pyplot.close("all")
    assert not result.failed
