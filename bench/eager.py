#!/usr/bin/env python3
"""eager.py SWEEP.jsonl: times eager PyTorch on the drawn cases of `mvn-tune sweep --log`, and fails if it wins any."""

import json
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.functional import relu, silu

from cases import DTYPES, EPS, Outputs, Run

# As in the sweep.
JUDGED_COPY_US = 8
# A round's calls read this much in all, so none finds its tensors in L2.
COLD_BYTES = 128 << 20
LEAST_CALLS = 2
# The GPU spins this long for each call while the host queues them, so the host's time does not count.
CYCLES_TO_QUEUE = 1_000_000


@dataclass(frozen=True)
class Sets:
    """A case's norms as PyTorch's own operators, where it has them. Tensors have three axes."""

    groups: int | None
    axes: list[int]
    channel_axis: int

    def norm(self, x: Tensor, w: Tensor | None = None, b: Tensor | None = None) -> Tensor:
        weight, bias = (None if it is None else it.flatten() for it in (w, b))
        if self.groups:
            return self._on_images(x, lambda x: functional.group_norm(x, self.groups, weight, bias, EPS))
        if 0 in self.axes:
            return self._on_images(x, lambda x: functional.batch_norm(x, None, None, weight, bias, True, eps=EPS))
        if self.axes == [self.channel_axis]:
            return self._on_rows(x, lambda x: functional.layer_norm(x, x.shape[-1:], weight, bias, EPS))
        return self._on_images(x, lambda x: functional.instance_norm(x, weight=weight, bias=bias, eps=EPS))

    def rms(self, x: Tensor, w: Tensor | None = None) -> Tensor:
        if self.groups:
            y = self._on_images(x, lambda x: _rms(x.unflatten(1, (self.groups, -1)), [2, 3, 4]).flatten(1, 2))
        elif self.axes == [self.channel_axis]:
            return self._on_rows(x, lambda x: functional.rms_norm(x, x.shape[-1:], w if w is None else w.flatten()))
        else:
            y = _rms(x, self.axes)
        return y if w is None else y * w

    def _on_rows(self, x: Tensor, norm: Callable[[Tensor], Tensor]) -> Tensor:
        return norm(x.transpose(self.channel_axis, 2)).transpose(self.channel_axis, 2)

    def _on_images(self, x: Tensor, norm: Callable[[Tensor], Tensor]) -> Tensor:
        images = x.unsqueeze(1).movedim(-1, 1) if self.channel_axis == 2 else x.unsqueeze(2)
        return norm(images).squeeze(2).transpose(1, self.channel_axis)


def _rms(x: Tensor, axes: list[int]) -> Tensor:
    return x * torch.rsqrt(x.square().mean(axes, keepdim=True) + EPS)


def _to_int8(n: Tensor) -> Outputs:
    scale = n.abs().amax(-1, keepdim=True) / 127
    return scale, (n / scale).round().to(torch.int8)


# Those of bench/tune/src/draw.rs, from a case's sets and its tensors.
FORMULAS: dict[str, Callable[[Sets, Any], Outputs]] = {
    "y = norm(x) * w + b": lambda s, t: (s.norm(t.x, t.w, t.b),),
    "y = rms(x) * w": lambda s, t: (s.rms(t.x, t.w),),
    "y = norm(x)": lambda s, t: (s.norm(t.x),),
    "y = silu(norm(x) * w + b)": lambda s, t: (silu(s.norm(t.x, t.w, t.b)),),
    "y = silu(norm(x + (bias + time)) * w + b)": lambda s, t: (silu(s.norm(t.x + (t.bias + t.time), t.w, t.b)),),
    "sum = x + h; y = rms(sum) * w": lambda s, t: (total := t.x + t.h, s.rms(total, t.w)),
    "sum = h + (x + bias); y = silu(norm(sum) * w + b)": lambda s, t: (
        total := t.h + (t.x + t.bias),
        silu(s.norm(total, t.w, t.b)),
    ),
    "y = relu(norm(x) * w + b + h)": lambda s, t: (relu(s.norm(t.x, t.w, t.b) + t.h),),
    "y = (norm(x) * w + b) * (1 + scale) + shift": lambda s, t: (s.norm(t.x, t.w, t.b) * (1 + t.scale) + t.shift,),
    "sum = h + rms(x) * (1 + w); y = rms(sum) * (1 + b)": lambda s, t: (
        total := t.h + s.rms(t.x, 1 + t.w),
        s.rms(total, 1 + t.b),
    ),
    "sum = h + time * x; y = norm(sum) * (1 + scale) + shift": lambda s, t: (
        total := t.h + t.time * t.x,
        s.norm(total) * (1 + t.scale) + t.shift,
    ),
    "y = rms(x) * w * silu(h)": lambda s, t: (s.rms(t.x, t.w) * silu(t.h),),
    "y = rms(x * silu(h)) * w": lambda s, t: (s.rms(t.x * silu(t.h), t.w),),
    "let n = norm(x) * w + b; s = amax(n) / 127; y = (n / s) as i8": lambda s, t: _to_int8(s.norm(t.x, t.w, t.b)),
}


def bound(case: dict[str, Any], device: str) -> Run:
    """The case's step on new tensors. Its gradients come with dense strides, as they do in the sweep."""
    dtype, is_backward = DTYPES[case["dtype"]], bool(case["gradients"])

    def made(shape: list[int], strides: list[int] | None) -> Tensor:
        tensor = torch.randn(shape, device=device, dtype=dtype)
        return (tensor.as_strided(shape, strides) if strides else tensor).requires_grad_(is_backward)

    tensors = {name: made(it["shape"], it["strides"]) for name, it in case["inputs"].items()}
    sets = Sets(case["groups"], case["axes"] or [2], 1 if case["layout"] == "nchw" else 2)

    def forward() -> Outputs:
        return FORMULAS[case["formula"]](sets, SimpleNamespace(**tensors))

    if not is_backward:
        return forward
    outputs = forward()
    seeds = [torch.randn(output.shape, device=device, dtype=dtype) for output in outputs]
    return lambda: torch.autograd.grad(outputs, list(tensors.values()), seeds, retain_graph=True)


def microseconds(case: dict[str, Any]) -> float:
    """The lesser of two rounds. The first also fills PyTorch's caches."""
    calls = max(LEAST_CALLS, math.ceil(COLD_BYTES / 2 / math.prod(case["shape"]) / DTYPES[case["dtype"]].itemsize))
    runs, times = [bound(case, "cuda") for _ in range(calls)], []
    for _ in range(2):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(calls * CYCLES_TO_QUEUE)
        start.record()
        for run in runs:
            run()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / calls)
    return float(min(times))


def main(log: str) -> int:
    rows = [json.loads(line) for line in Path(log).read_text().splitlines()]
    judged = [row for row in rows if row["case"]["formula"] and row["copy"] >= JUDGED_COPY_US]
    leads = {row["case"]["name"]: microseconds(row["case"]) / row["time"] for row in judged}
    lost = {name: round(lead, 2) for name, lead in leads.items() if lead < 1}
    print(f"{len(leads)} cases; mvn's lead is {geometric_mean(leads.values()):.2f}, at least {min(leads.values()):.2f}")
    print(f"eager PyTorch is faster on {len(lost)}: {lost}")
    return int(bool(lost))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
