"""The host's time for one norm in compiled code, by Inductor and by mvn: `python bench/compiled_host_time.py [DEVICE]`.

A norm's time is what it adds to a chain of tiny matmuls, which keep it from fusing with the next. There is no CUDA
graph. The chains take turns in shuffled order, and each gets the median of its rounds.
"""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

# Unless the package is installed, it is the one that bindings/python/build-in-place.sh leaves in the checkout.
sys.path.append(str(Path(__file__).resolve().parent.parent / "bindings/python/python"))

import mvnorm.torch  # noqa: F401
from rounds import in_rounds

LINKS, WIDTH = 24, 64
CALLS, ROUNDS = 10, 41

Norm = Callable[[Tensor, Tensor, Tensor], Tensor]

NORMS: dict[str, Norm] = {
    "layer_norm": lambda x, weight, bias: functional.layer_norm(x, (WIDTH,), weight, bias),
    "rms_norm": lambda x, weight, _: functional.rms_norm(x, (WIDTH,), weight),
}
BACKENDS = {"inductor": None, "mvnorm": {"mvnorm.take_all": True}}


def compiled_chain(norm: Norm, backend: str, device: str) -> Callable[[], Tensor]:
    def chain(x: Tensor, matrix: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        for _ in range(LINKS):
            x = norm(x, weight, bias) @ matrix
        return x

    shapes = (8, WIDTH), (WIDTH, WIDTH), (WIDTH,), (WIDTH,)
    tensors = [torch.randn(shape, device=device, dtype=torch.bfloat16) for shape in shapes]
    # The chains share their source, and each would otherwise pay for looking at the others' guards.
    chain.__code__ = chain.__code__.replace()
    run = partial(torch.compile(chain, backend=backend, options=BACKENDS[backend], fullgraph=True), *tensors)
    run()
    return run


def microseconds_a_link(run: Callable[[], Tensor], device: str) -> float:
    torch.get_device_module(device).synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        run()
    return (time.perf_counter() - start) * 1e6 / CALLS / LINKS


def main(device: str) -> None:
    runs = {(name, it): compiled_chain(norm, it, device) for name, norm in NORMS.items() for it in BACKENDS}
    runs["none", "inductor"] = compiled_chain(lambda x, *_: x, "inductor", device)
    times = in_rounds(runs, ROUNDS, lambda key: microseconds_a_link(runs[key], device))

    matmul = statistics.median(times["none", "inductor"])
    print("| Call | Inductor, µs | mvn, µs | Ratio |\n|---|---|---|---|")
    for name in NORMS:
        theirs, ours = (statistics.median(times[name, backend]) - matmul for backend in BACKENDS)
        print(f"| `{name}` | {theirs:.1f} | {ours:.1f} | {ours / theirs:.2f} |")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "cuda")
