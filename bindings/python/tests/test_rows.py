"""The short cut for contiguous rows changes nothing but the time."""

from collections.abc import Callable
from typing import Any
from unittest import mock

import pytest
import torch
from exact import leaf
from torch import Tensor
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import mvnorm.torch as ours
from mvnorm.torch import _plain


class Subclass(Tensor):
    pass


@pytest.mark.parametrize("trained", [0, 1, 2], ids=["x", "weight", "bias"])
@pytest.mark.parametrize(("batch", "row"), [((3, 2), (8,)), ((3,), (2, 8)), ((), (8,)), ((2, 0), (8,))], ids=str)
def test_it_gives_the_general_ways_bits(
    batch: tuple[int, ...], row: tuple[int, ...], trained: int, device: str
) -> None:
    x, weight, bias, dy = inputs = [torch.randn(shape, device=device) for shape in (batch + row, row, row, batch + row)]
    inputs[trained].requires_grad_()
    with mock.patch.object(_plain, "forward", side_effect=AssertionError("the short cut was not taken")):
        short = ours.layer_norm(x, row, weight, bias)
        with torch.no_grad():
            unrecorded = ours.layer_norm(x, row, weight, bias)
    general = ours.normalize(x, axes=range(-len(row), 0), scale=weight, bias=bias)
    assert_close(*[(y, torch.autograd.grad(y, inputs[trained], dy)) for y in (short, general)], rtol=0, atol=0)
    assert_close(unrecorded, general)
    assert short.is_contiguous() and not unrecorded.requires_grad


@pytest.mark.parametrize("position", [0, 1, 2], ids=["x", "weight", "bias"])
@pytest.mark.parametrize(
    "change", [torch._neg_view, lambda t: t.as_subclass(Subclass), lambda t: t.repeat_interleave(2, -1)[..., ::2]]
)
def test_unusual_tensors(change: Callable[[Tensor], Tensor], position: int) -> None:
    x, *parameters = (change(t) if i == position else t for i, t in enumerate([torch.randn(3, 8), *torch.randn(2, 8)]))
    y, wanted = (module.layer_norm(x, (8,), *parameters) for module in (ours, functional))
    assert type(y) is type(wanted)
    assert_close(y, wanted)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_what_has_no_plain_rows_goes_to_pytorch() -> None:
    nested = torch.nested.nested_tensor([torch.randn(2, 8), torch.randn(3, 8)])
    weight, bias = torch.randn(2, 8)
    assert_close(*[module.layer_norm(nested, (8,), weight, bias).unbind() for module in (ours, functional)])
    nine_axes = torch.randn([2] * 9)
    assert torch.equal(ours.layer_norm(nine_axes, (2,)), functional.layer_norm(nine_axes, (2,)))
    assert ours.layer_norm(torch.empty(3, 8, device="meta"), (8,)).is_meta
    traced = torch.fx.symbolic_trace(lambda x: ours.layer_norm(x, x.shape[1:]))
    assert "functional.layer_norm" in traced.code


@pytest.mark.parametrize(
    "arguments", [((4,),), ((3, 3, 8),), ((),), ((8,), torch.ones(1)), ((8,), None, torch.ones(3, 8))], ids=str
)
def test_shapes_that_do_not_fit_raise_pytorchs_error(arguments: tuple[Any, ...]) -> None:
    with pytest.raises(RuntimeError, match="normalized_shape"):
        ours.layer_norm(torch.ones(3, 8), *arguments)


def test_hooks_get_all_that_is_saved(device: str) -> None:
    x, weight, sizes = leaf(3, 8, device=device), leaf(8, device=device), []

    def pack(tensor: Tensor) -> Tensor:
        sizes.append(tensor.numel())
        return tensor.cpu()

    def gradients(y: Tensor) -> tuple[Tensor, ...]:
        return torch.autograd.grad(y, (x, weight), x.detach().flip(1))

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor.to(device)):
        offloaded = ours.layer_norm(x, (8,), weight)
    assert sizes == [24, 8, 6]
    for y in offloaded, checkpoint(ours.layer_norm, x, (8,), weight, use_reentrant=False):
        assert_close(gradients(y), gradients(ours.layer_norm(x, (8,), weight)), rtol=0, atol=0)
