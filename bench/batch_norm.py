#!/usr/bin/env python3
"""Checks and times BatchNorm in training beside cuDNN's, between matmuls, on ResNet-50's shapes in f16."""

import argparse
import functools
import itertools
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from cases import Outputs, Run
from harness import Row, cold_sets, copies, note_times, save, time_between_matmuls

# Unless the package is installed, it is the one that bindings/python/build-in-place.sh leaves in the checkout.
sys.path.append(str(Path(__file__).resolve().parent.parent / "bindings/python/python"))

import mvnorm.torch

Norm = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]

SHAPES = [(64, 64, 112, 112), (64, 256, 56, 56), (64, 128, 28, 28), (64, 1024, 14, 14), (64, 512, 7, 7)]
LAYOUTS = {"NCHW": torch.contiguous_format, "NHWC": torch.channels_last}
# How many tensors of x's size must move.
PASSES = {"forward": 2, "both": 5}
TOLERANCE = 2e-3
NORMS: dict[str, Norm] = {
    "cudnn": lambda x, w, b, mean, var: torch.cudnn_batch_norm(x, w, b, mean, var, True, 0.1, 1e-5)[0],
    "mvn": lambda x, w, b, mean, var: mvnorm.torch.batch_norm(x, mean, var, w, b, True, 0.1, 1e-5),
}


def arguments(shape: tuple[int, ...], layout: str) -> Outputs:
    """dy, x, the weight and the bias, and the running mean and variance."""
    blank = torch.empty(shape, device="cuda", dtype=torch.float16, memory_format=LAYOUTS[layout])
    w, b, mean, var = (torch.rand(shape[1], device="cuda") + 0.5 for _ in range(4))
    x = torch.randn_like(blank).add_(1)
    return blank.normal_(), x.requires_grad_(), w.requires_grad_(), b.requires_grad_(), mean, var


def step(norm: Norm, passes: str, dy: Tensor, *inputs: Tensor) -> Outputs:
    y = norm(*inputs)
    gradients = torch.autograd.grad(y, inputs[:3], dy) if passes == "both" else ()
    return y.detach(), *inputs[3:], *gradients


def difference(inputs: Outputs) -> float:
    """The largest relative L2 distance between any of mvn's results and cuDNN's."""
    theirs, ours = (step(norm, "both", *inputs[:4], *(t.clone() for t in inputs[4:])) for norm in NORMS.values())
    distances = [(a.float() - b.float()).norm() / b.float().norm() for a, b in zip(ours, theirs, strict=True)]
    return float(torch.stack(distances).max())


def measure(shape: tuple[int, ...], layout: str, passes: str) -> Row:
    least_bytes = PASSES[passes] * 2 * torch.Size(shape).numel()
    sets = [arguments(shape, layout) for _ in range(cold_sets(least_bytes, 64))]
    row: Row = {"case": f"{list(shape)} {layout} {passes}", "error": difference(sets[0])}
    runs: dict[str, list[Run]] = {
        name: [functools.partial(step, norm, passes, *inputs) for inputs in sets] for name, norm in NORMS.items()
    }
    note_times(row, time_between_matmuls(runs | copies(least_bytes, len(sets)), len(sets), hot=False))
    return row


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()

    torch.cuda.set_stream(torch.cuda.Stream())
    print(f"{'microseconds':34}{'copy':>8}{'cudnn':>8}{'mvn':>8}{'lead':>8}{'error':>10}")
    rows = []
    for passes, layout, shape in itertools.product(PASSES, LAYOUTS, SHAPES):
        rows.append(row := measure(shape, layout, passes))
        theirs, ours = row["us"]["cudnn"], row["us"]["mvn"]
        print(f"{row['case']:34}{row['copy_us']:8.1f}{theirs:8.1f}{ours:8.1f}{theirs / ours:8.2f}{row['error']:10.1e}")
    save(rows, args.json)
    return int(not all(row["error"] <= TOLERANCE for row in rows))


if __name__ == "__main__":
    sys.exit(main())
