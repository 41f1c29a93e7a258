"""Tensors that start between two elements' addresses, as those of GPT-2's safetensors file do once it is mapped."""

import pytest
import torch
from torch.testing import assert_close

import mvnorm.torch


def misaligned(tensor: torch.Tensor) -> torch.Tensor:
    memory = bytearray(3) + tensor.numpy().tobytes()
    moved = torch.frombuffer(memory, dtype=tensor.dtype, offset=3).view(tensor.shape)
    assert moved.data_ptr() % moved.itemsize
    return moved


@pytest.mark.parametrize("role", ["x", "weight", "bias", "dy"])
def test_a_misaligned_input_gives_the_same_results(role: str) -> None:
    def results(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, dy: torch.Tensor) -> tuple[object, ...]:
        leaves = [tensor.detach().requires_grad_() for tensor in (x, weight, bias)]
        y = mvnorm.torch.layer_norm(leaves[0], [8], *leaves[1:])
        return y, torch.autograd.grad(y, leaves, dy)

    tensors = {"x": torch.randn(3, 8), "weight": torch.randn(8), "bias": torch.randn(8), "dy": torch.randn(3, 8)}
    wanted = results(**tensors)
    assert_close(results(**tensors | {role: misaligned(tensors[role])}), wanted, rtol=0, atol=0)
