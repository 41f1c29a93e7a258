"""The host's time for one eager call of `mvnorm.torch`, beside PyTorch's own: `python bench/host_time.py [DEVICE]`.

The tensors are tiny, so the GPU never falls behind. All calls take turns in shuffled order, and each gets the median
of its rounds. A backward call is one link of a chain of norms, so that starting autograd's engine hardly counts.
"""

import itertools
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

# Unless the package is installed, it is the one that bindings/python/build-in-place.sh leaves in the checkout.
sys.path.append(str(Path(__file__).resolve().parent.parent / "bindings/python/python"))

import mvnorm.torch
from rounds import in_rounds

CALLS = 100
ROUNDS = 31

# Given a norm and its arguments, makes the calls and returns the seconds that they took.
Timing = Callable[[Callable[..., Tensor], tuple[Any, ...]], float]


def forward(norm: Callable[..., Tensor], arguments: tuple[Any, ...]) -> float:
    start = time.perf_counter()
    for _ in range(CALLS):
        norm(*arguments)
    return time.perf_counter() - start


def backward(norm: Callable[..., Tensor], arguments: tuple[Any, ...]) -> float:
    """Each link has parameters of its own, or autograd would launch kernels to add up their gradients."""
    x, *rest = arguments
    y, leaves = x, [x]
    for _ in range(CALLS):
        own = [it.detach().requires_grad_() if isinstance(it, Tensor) else it for it in rest]
        y = norm(y, *own)
        leaves += [it for it in own if isinstance(it, Tensor)]
    dy = torch.ones_like(y)
    start = time.perf_counter()
    torch.autograd.grad(y, leaves, dy)
    return time.perf_counter() - start


STEPS: dict[str, Timing] = {
    "Forward, without autograd": torch.no_grad()(forward),
    "Forward, with autograd": forward,
    "Backward": backward,
}


def main(device: str) -> None:
    rows = torch.randn(2, 4, 64, device=device, dtype=torch.bfloat16, requires_grad=True)
    image = torch.randn(2, 64, 2, 2, device=device, dtype=torch.bfloat16, requires_grad=True)
    weight, bias = (torch.nn.Parameter(torch.randn_like(rows[0, 0])) for _ in range(2))
    calls = {
        "layer_norm": (rows, (64,), weight, bias),
        "rms_norm": (rows, (64,), weight),
        "group_norm": (image, 8, weight, bias),
        "instance_norm": (image, None, None, weight, bias),
    }
    libraries = torch.nn.functional, mvnorm.torch

    def timed(key: tuple[str, str, Any]) -> float:
        step, name, library = key
        if rows.is_cuda:
            torch.cuda.synchronize()
        return STEPS[step](getattr(library, name), calls[name])

    seconds = in_rounds(itertools.product(STEPS, calls, libraries), ROUNDS, timed)
    print("| Step | Call | PyTorch, µs | mvn, µs | Ratio |\n|---|---|---|---|---|")
    for step in STEPS:
        for name in calls:
            theirs, ours = (statistics.median(seconds[step, name, it]) / CALLS * 1e6 for it in libraries)
            print(f"| {step} | `{name}` | {theirs:.1f} | {ours:.1f} | {ours / theirs:.2f} |")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "cuda")
