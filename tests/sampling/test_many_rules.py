"""A program that makes a new rule at each step keeps only so much of the old ones."""

import gc

import numpy as np
import pytest
from llvmlite import binding

import numbadcn as nd
from numbadcn.sampling.graph import Graph


def step(factor):
    image, points = np.ones((1, 1, 2), np.float32), np.full((1, 1, 1, 1, 1), 0.5, np.float32)
    rule = nd.interpolation(lambda t: factor * t * t)
    output = nd.sample(image, points, interpolation=rule, backend="cpu")
    assert output.item() == factor / 2
    assert nd.sample_backward(output, image, points, interpolation=rule, backend="cpu").points.item() == 0


def count_alive():
    gc.collect()
    kinds = list(map(type, gc.get_objects()))
    return kinds.count(binding.ExecutionEngine), kinds.count(Graph)


@pytest.mark.slow
def test_the_code_and_graphs_of_old_rules_are_freed():
    for factor in range(1, 141):
        step(factor)
    engines, graphs = count_alive()
    for factor in range(141, 161):
        step(factor)
    later_engines, later_graphs = count_alive()
    assert later_engines <= engines
    assert later_graphs <= graphs + 20  # each rule's own, until it leaves the operations' caches
    step(1)  # whose code has been freed
