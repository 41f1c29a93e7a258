"""PyTorch's own sample inputs for the norms, forward and backward."""

from collections.abc import Callable
from functools import partial
from typing import Any

import exact
import pytest
import torch
from torch import Tensor
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

import mvnorm.torch

NAMES = ["layer_norm", "rms_norm", "group_norm", "instance_norm", "batch_norm"]
OPS = {name: next(op for op in op_db if op.name == f"nn.functional.{name}") for name in NAMES}


def evaluate(norm: Callable[..., Tensor], call: Any, dtype: torch.dtype, dy: Tensor) -> list[Tensor]:
    """The result, the running statistics after the call, and the gradients."""
    args, kwargs = tree_map_only(
        Tensor, lambda t: t.detach().to(dtype, copy=True).requires_grad_(t.requires_grad), call
    )
    tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor)]
    y = norm(*args, **kwargs)
    leaves = [t for t in tensors if t.requires_grad]
    gradients = torch.autograd.grad(y, leaves, dy.to(dtype), materialize_grads=True)
    return [y, *(t for t in tensors if not t.requires_grad), *gradients]


def is_left_to_pytorch(name: str, sample: Any) -> bool:
    keywords = sample.kwargs
    if name == "batch_norm":
        return not keywords.get("training") or sample.input.numel() == 0
    return (keywords.get("eps") or 0) < 0 or keywords.get("running_mean") is not None


@pytest.mark.parametrize("dtype", exact.ERRORS, ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_samples(name: str, dtype: torch.dtype, device: str) -> None:
    ours, theirs, covered = getattr(mvnorm.torch, name), getattr(torch.nn.functional, name), 0
    for sample in OPS[name].reference_inputs(device, dtype, requires_grad=True):
        call, dy = ((sample.input, *sample.args), dict(sample.kwargs)), torch.randn_like(sample.input)
        actual = evaluate(ours, call, dtype, dy)
        mvn_ran = actual[0].grad_fn.name().startswith("Mvnorm")
        assert mvn_ran != is_left_to_pytorch(name, sample), sample
        if not mvn_ran:
            torch.testing.assert_close(actual, evaluate(theirs, call, dtype, dy), equal_nan=True)
            continue
        covered += 1
        if name == "rms_norm" and len(sample.args) < 3 and sample.kwargs.get("eps") is None:
            call[1]["eps"] = torch.finfo(torch.float32).eps
        for result, wanted in zip(actual, evaluate(theirs, call, torch.float64, dy), strict=True):
            # The samples are of order 1, so this is also the size of the terms that cancel in a gradient.
            size = float(wanted.detach().abs().max().clamp(min=1)) if wanted.numel() else 1
            assert result.dtype == dtype
            torch.testing.assert_close(result.double(), wanted, rtol=0, atol=exact.ERRORS[dtype] * size)
    assert covered > 0


@pytest.mark.parametrize("name", [name for name in NAMES if OPS[name].error_inputs_func])
def test_mistakes_raise_what_pytorch_raises(name: str, device: str) -> None:
    for mistake in OPS[name].error_inputs(device):
        sample = mistake.sample_input
        call = partial(getattr(mvnorm.torch, name), sample.input, *sample.args, **sample.kwargs)
        # PyTorch 2.16 refuses groups with no elements, which mvn has always taken.
        if name == "group_norm" and sample.input.numel() == 0:
            assert call().shape == sample.input.shape
            continue
        with pytest.raises(mistake.error_type, match=mistake.error_regex):
            call()
