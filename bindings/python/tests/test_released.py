"""What the first release saved still opens, and computes the same."""

import pickle

import torch
from dispatched import pytorch_normalizes
from exact import assert_near, assert_same_function, leaf
from released_model import PICKLE, PROGRAM, SHAPE, Norms
from torch.nn import functional

import mvnorm.torch


def test_a_pickled_model() -> None:
    saved, original, x = pickle.loads(PICKLE.read_bytes()), Norms(), leaf(*SHAPE, device="cpu")
    assert_same_function(lambda: saved(x), lambda: original(x), [x])
    assert not pytorch_normalizes(saved, x)
    mvnorm.torch.patch(original)
    assert [type(norm) for norm in saved] == [type(norm) for norm in original]
    mvnorm.torch.unpatch(saved)
    assert [type(norm) for norm in saved] == [type(norm) for norm in Norms()]


def test_an_exported_program() -> None:
    program, x, dy = torch.export.load(PROGRAM), leaf(*SHAPE, device="cpu"), torch.randn(SHAPE)
    called = [str(node.target).split(".")[1] for node in program.graph.nodes if str(node.target).startswith("mvnorm.")]
    assert set(called) == {"normalize", "normalize_backward", "moments", "merge_moments"}
    assert called.count("normalize") == len(Norms()) + 2
    y = functional.layer_norm(x, SHAPE[-1:])
    for pair in zip(program.module()(x, dy), (Norms()(x), y, *torch.autograd.grad(y, x, dy)), strict=True):
        assert_near(*pair)
