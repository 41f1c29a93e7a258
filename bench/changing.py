"""Norms whose sizes change from one request to the next, each by options, as a formula and in PyTorch."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

import mvnorm.torch

Norm = Callable[[Tensor, Tensor, Tensor], Tensor]

EPS = 1e-5
GROUPS = 32


@dataclass(frozen=True)
class Workload:
    ranges: tuple[range, ...]
    """Of each size that a request chooses."""
    x: Callable[..., Tensor]
    """From a maker of dense tensors, and those sizes."""
    parameters: tuple[int, ...]
    """The shape of the weight and of the bias."""
    options: Norm
    formula: Norm
    pytorch: Norm


def _formula(text: str, groups: int | None = None) -> Norm:
    def norm(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
        inputs = {"x": x, "w": w} | ({"b": b} if "+ b" in text else {})
        return mvnorm.torch.evaluate(text, inputs, groups=groups, eps=EPS)["y"]

    return norm


def _group_norm(ranges: tuple[range, ...], x: Callable[..., Tensor]) -> Workload:
    return Workload(
        ranges,
        x,
        (512,),
        lambda x, w, b: mvnorm.torch.group_norm(x, GROUPS, w, b, EPS),
        _formula("y = norm(x) * w + b", GROUPS),
        lambda x, w, b: functional.group_norm(x, GROUPS, w, b, EPS),
    )


WORKLOADS = {
    "qk": Workload(
        (range(1, 4097),),
        lambda dense, tokens: dense(1, tokens, 8, 256).transpose(1, 2),
        (256,),
        lambda x, w, _: mvnorm.torch.rms_norm(x, (256,), w, EPS),
        _formula("y = rms(x) * w"),
        lambda x, w, _: functional.rms_norm(x, (256,), w, EPS),
    ),
    "last": Workload(
        (range(1, 4097),),
        lambda dense, tokens: dense(4, tokens, 2048)[:, -1],
        (2048,),
        lambda x, w, b: mvnorm.torch.layer_norm(x, (2048,), w, b, EPS),
        _formula("y = norm(x) * w + b"),
        lambda x, w, b: functional.layer_norm(x, (2048,), w, b, EPS),
    ),
    "adaln": Workload(
        (range(1, 4097),),
        lambda dense, tokens: dense(2, tokens, 3072),
        (2, 1, 3072),
        lambda x, w, b: mvnorm.torch.normalize(x, scale=w, bias=b, scale_offset=1.0, eps=EPS),
        _formula("y = norm(x) * (1 + w) + b"),
        lambda x, w, b: functional.layer_norm(x, (3072,), eps=EPS) * (1 + w) + b,
    ),
    "audio": _group_norm((range(100, 16001),), lambda dense, frames: dense(1, 512, frames)),
    "image": _group_norm((range(16, 257),) * 2, lambda dense, *pixels: dense(1, *pixels, 512).permute(0, 3, 1, 2)),
}


class Pool:
    """Random values that tensors of any size are views of, so that making one takes no time."""

    def __init__(self, device: str) -> None:
        self.values = torch.randn(1 << 25, device=device, dtype=torch.bfloat16)

    def dense(self, *shape: int) -> Tensor:
        return self.values[: math.prod(shape)].view(shape)

    def like(self, tensor: Tensor) -> Tensor:
        """For a dense tensor. Its values are the pool's last."""
        return self.values.as_strided(tensor.shape, tensor.stride(), len(self.values) - tensor.numel())
