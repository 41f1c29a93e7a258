"""Tensors whose storage has shrunk under them, as FSDP leaves a weight."""

import numpy as np
import pytest
import torch
from exact import leaf
from torch import Tensor

import mvnorm
import mvnorm.torch as ours


def freed(tensor: Tensor, kept_bytes: int = 0) -> Tensor:
    """The second half of a storage, so that its address is not null."""
    view = torch.stack([tensor, tensor])[1]
    view.untyped_storage().resize_(kept_bytes)
    return view


@pytest.mark.parametrize("kept", [0, 0.5, 0.99])
@pytest.mark.parametrize("role", ["x", "scale", "bias"])
def test_the_norms_raise(role: str, kept: float, device: str) -> None:
    shapes = {"x": (2, 64, 64), "scale": (64,), "bias": (64,)}
    tensors = {name: torch.ones(shape, device=device) for name, shape in shapes.items()}
    x, weight, bias = (tensors | {role: freed(tensors[role], int(kept * 2 * tensors[role].nbytes))}).values()
    for norm, sets in (ours.layer_norm, (64,)), (ours.group_norm, 2):
        # So that the next call could be replayed.
        norm(tensors["x"], sets, tensors["scale"], tensors["bias"])
        with pytest.raises(mvnorm.Error, match=f"{role} needs .* bytes, but its storage has"):
            norm(x, sets, weight, bias)


def test_the_fused_forms_raise(device: str) -> None:
    x = torch.ones(2, 64, device=device)
    for call in {"residual": x}, {"out_scale": x[0, 0]}, {"moments": ours.moments(x)}:
        with pytest.raises(mvnorm.Error, match="its storage has 0"):
            ours.normalize(x, out_dtype=torch.int8, **{name: freed(tensor) for name, tensor in call.items()})


def test_a_weight_that_is_freed_before_the_backward_pass_raises(device: str) -> None:
    x, weight = leaf(2, 64, device=device), torch.ones(128, device=device)[64:]
    y = ours.layer_norm(x, (64,), weight)
    weight.untyped_storage().resize_(0)
    with pytest.raises(mvnorm.Error, match="scale needs 512 bytes, but its storage has 0"):
        y.sum().backward()


def test_beside_another_librarys_x() -> None:
    for scale in freed(torch.ones(64)), torch._neg_view(torch.ones(64)):
        with pytest.raises(mvnorm.Error, match="scale's storage is freed or negated"):
            mvnorm.normalize(np.ones((2, 64), np.float32), scale=scale)
