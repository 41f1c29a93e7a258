#!/usr/bin/env python3
"""Times calls at sizes that are new to the process, compilations included, with the driver's disk cache off.

Each part has a fresh process. They start side by side, and are timed one at a time.
"""

import argparse
import itertools
import json
import math
import multiprocessing
import os
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

# Unless the package is installed, it is the one that bindings/python/build-in-place.sh leaves in the checkout.
sys.path.append(str(Path(__file__).resolve().parent.parent / "bindings/python/python"))

import mvnorm.torch
from changing import WORKLOADS, Pool
from mvnorm import _native

Row = dict[str, Any]
Size = tuple[int, ...]

MEAN_MS, FIRST_MS = 3, 50
# What memory may gain over the second half of the sizes, in each process.
GROWTH_MIB = 4
BF16_ERROR = 8e-3
# An image has eight times the sides of its latents: 256 to 768 pixels, and 512 to 1,024.
LATENT_SIDES = {"small": range(32, 97), "large": range(64, 129)}
# How many sizes come before the timed ones, are timed, and are visited in all; and how many the VAE decodes.
COUNTS = {"cuda": (12, 150, 2000, 100), "cpu": (2, 4, 12, 2)}


def milliseconds(call: Callable[[], object], device: str) -> float:
    """Until the call's work is done."""
    wait = torch.get_device_module(device).synchronize
    wait()
    start = time.perf_counter()
    call()
    wait()
    return (time.perf_counter() - start) * 1e3


def distinct_sizes(ranges: Sequence[range], count: int, device: str) -> list[Size]:
    """The CPU, which only tries the script out, gets the least ones."""
    choices = [sizes if device == "cuda" else sizes[:count] for sizes in ranges]
    return random.Random(0).sample(list(itertools.product(*choices)), count)


def error(got: Tensor, wanted: Tensor) -> float:
    distance = float((got.detach().float() - wanted.detach()).norm() / wanted.detach().norm())
    return math.inf if math.isnan(distance) else distance


class Sweep:
    """One workload, by options or as a formula, and forward or through both passes."""

    def __init__(self, device: str, workload: str, spelling: str, passes: str) -> None:
        self.device, self.workload, self.trains = device, WORKLOADS[workload], passes == "both"
        self.norm, self.pool = getattr(self.workload, spelling), Pool(device)
        self.parameters = torch.randn(2, *self.workload.parameters, device=device, dtype=torch.bfloat16).unbind()
        self.sizes, self.visited = distinct_sizes(self.workload.ranges, COUNTS[device][2], device), 0
        # PyTorch's own first call imports and loads much. A server's allocator has memory at hand, too.
        self.run(self.workload.pytorch, self.inputs(self.sizes[0], torch.float32))
        torch.empty(1 << 29, dtype=torch.uint8, device=device)

    def inputs(self, size: Size, dtype: torch.dtype = torch.bfloat16) -> list[Tensor]:
        tensors = self.workload.x(self.pool.dense, *size), *self.parameters
        return [tensor.detach().to(dtype).requires_grad_(self.trains) for tensor in tensors]

    def run(self, norm: Callable[..., Tensor], inputs: list[Tensor], dy: Tensor | None = None) -> list[Tensor]:
        y = norm(*inputs)
        if not self.trains:
            return [y]
        gradients = torch.autograd.grad(y, inputs, self.pool.like(y) if dy is None else dy, allow_unused=True)
        return [y, *(gradient for gradient in gradients if gradient is not None)]

    def error(self, size: Size) -> float:
        got = self.run(self.norm, self.inputs(size))
        wanted = self.run(self.workload.pytorch, self.inputs(size, torch.float32), self.pool.like(got[0]).float())
        return max(error(*pair) for pair in zip(got, wanted, strict=True))

    def visit(self, until: int) -> list[float]:
        sizes, self.visited = self.sizes[self.visited : until], until
        return [milliseconds(partial(self.run, self.norm, self.inputs(size)), self.device) for size in sizes]

    def measure(self) -> Row:
        earlier, timed, *_ = COUNTS[self.device]
        first, early_kernels = self.visit(earlier), _native.compiled_kernels()
        times = self.visit(earlier + timed)
        row: Row = {"first_ms": first[0], "earlier_ms": sum(first), "earlier_kernels": early_kernels}
        row |= {"mean_ms": statistics.mean(times), "median_ms": statistics.median(times), "worst_ms": max(times)}
        row |= {"kernels": _native.compiled_kernels(), "error": max(map(self.error, self.sizes[: self.visited : 20]))}
        return row | {"met": row["mean_ms"] <= MEAN_MS and row["error"] <= BF16_ERROR}

    def memory(self, until: int) -> tuple[float, float, int]:
        """After that many sizes: MiB on the host, MiB that PyTorch's tensors take on the GPU, and the kernels."""
        for size in self.sizes[self.visited : until]:
            self.run(self.norm, self.inputs(size))
        self.visited = until
        torch.get_device_module(self.device).synchronize()
        torch.cuda.empty_cache()
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        return resident / 2**20, torch.cuda.memory_allocated() / 2**20, _native.compiled_kernels()

    def gpu_mib(self) -> float:
        """Of all processes."""
        free, total = torch.cuda.mem_get_info() if self.device == "cuda" else (0, 0)
        return (total - free) / 2**20


class Vae:
    """Stable Diffusion's decoder, with random weights."""

    def __init__(self, device: str, images: str, norms: str) -> None:
        from diffusers.models.autoencoders.vae import Decoder

        self.device, self.is_patched = device, norms == "patched"
        self.sides = LATENT_SIDES[images] if device == "cuda" else range(4, 8)
        self.dtype, widths = (torch.bfloat16, (128, 256, 512, 512)) if device == "cuda" else (torch.float32, (32,) * 4)
        with torch.device(device):
            self.decoder = Decoder(4, 3, ("UpDecoderBlock2D",) * 4, widths, layers_per_block=2)
        self.decoder.to(dtype=self.dtype, memory_format=torch.channels_last).requires_grad_(False).eval()
        # Otherwise whichever side came first would read cuDNN from the disk for both.
        self.decoder(self.latents((8, 8)))

    def latents(self, size: Size) -> Tensor:
        return torch.randn(1, *size, 4, device=self.device, dtype=self.dtype).permute(0, 3, 1, 2)

    def measure(self) -> Row:
        sizes = distinct_sizes([self.sides] * 2, COUNTS[self.device][3], self.device)
        inputs = [self.latents(size) for size in sizes]
        swapped = len(mvnorm.torch.patch(self.decoder).swapped) if self.is_patched else 0
        times = [milliseconds(partial(self.decoder, latents), self.device) for latents in inputs]
        row: Row = {"total_ms": sum(times), "first_ms": times[0], "median_ms": statistics.median(times)}
        row |= {"worst_ms": max(times), "kernels": _native.compiled_kernels(), "swapped": swapped}
        got = [self.decoder(latents) for latents in inputs[:2]]
        mvnorm.torch.unpatch(self.decoder)
        self.decoder.float()
        errors = [error(image, self.decoder(latents.float())) for image, latents in zip(got, inputs, strict=False)]
        return row | {"error": max(errors)}


class First:
    """A process's first call of mvn, which also loads the driver's compiler, and then a first call at other widths."""

    def __init__(self, device: str, norm: str) -> None:
        self.device, self.name = device, norm
        self.x = torch.randn(512, 4096, device=device, dtype=torch.bfloat16)
        self.parameters = list(self.x[: 2 if norm == "layer_norm" else 1].clone())

    def at_width(self, width: int) -> float:
        x = torch.randn(512, width, device=self.device, dtype=torch.bfloat16)
        parameters = x[: len(self.parameters)].clone()
        return milliseconds(partial(getattr(mvnorm.torch, self.name), x, (width,), *parameters, eps=1e-5), self.device)

    def measure(self) -> Row:
        call = partial(getattr(mvnorm.torch, self.name), self.x, (4096,), *self.parameters, eps=1e-5)
        row: Row = {"first_ms": milliseconds(call, self.device), "kernels": _native.compiled_kernels()}
        wide = [parameter.float() for parameter in self.parameters]
        row["error"] = error(call(), getattr(torch.nn.functional, self.name)(self.x.float(), (4096,), *wide, eps=1e-5))
        later = [self.at_width(width) for width in (768, 1024, 2048, 3072, 5120, 8192)]
        row |= {"least_later_ms": min(later), "median_later_ms": statistics.median(later), "most_later_ms": max(later)}
        return row | {"met": row["first_ms"] <= FIRST_MS and row["error"] <= BF16_ERROR}


SWEEPS = ["-".join(words) for words in itertools.product(WORKLOADS, ["options", "formula"], ["forward", "both"])]
VAES = ["-".join(words) for words in itertools.product(["vae"], LATENT_SIDES, ["unpatched", "patched"])]
PARTS = [*SWEEPS, *VAES, "first-rms_norm", "first-layer_norm"]

_part: Any = None  # a worker's own


def _start(name: str, device: str) -> None:
    global _part
    torch.manual_seed(0)
    torch.set_num_threads(1)
    kind, *words = name.split("-")
    _part = {"vae": Vae, "first": First}[kind](device, *words) if name not in SWEEPS else Sweep(device, kind, *words)


def _call(method: str, *arguments: object) -> Any:  # noqa: ANN401
    return getattr(_part, method)(*arguments)


def show(name: str, row: Row) -> None:
    cells = [f"{key} {value:.4g}" if isinstance(value, float) else f"{key} {value}" for key, value in row.items()]
    print(f"{name:22}", ", ".join(cells), flush=True)


def memory(workers: dict[str, ProcessPoolExecutor], device: str) -> dict[str, Row]:
    """The sweeps go on side by side, and all stand still for each reading."""
    most = COUNTS[device][2]
    stops, readings, gpu = [most // 4, most // 2, most * 3 // 4, most], [], []
    for stop in stops:
        pending = [worker.submit(_call, "memory", stop) for worker in workers.values()]
        readings.append([reading.result() for reading in pending])
        gpu.append(round(next(iter(workers.values())).submit(_call, "gpu_mib").result()))
    rows = {}
    for name, own in zip(workers, zip(*readings, strict=True), strict=True):
        host, tensors, kernels = ([round(value, 1) for value in values] for values in zip(*own, strict=True))
        is_flat = host[-1] - host[1] <= GROWTH_MIB and tensors[-1] <= tensors[1]
        rows[f"memory-{name}"] = {"host_mib": host, "tensors_mib": tensors, "kernels": kernels, "met": is_flat}
    return rows | {"memory-gpu": {"sizes": stops, "mib": gpu, "met": gpu[-1] - gpu[1] <= GROWTH_MIB * len(workers)}}


def measure(names: Iterable[str], device: str, reads_memory: bool) -> dict[str, Row]:
    workers = {name: ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for name in names}
    started = {name: worker.submit(_start, name, device) for name, worker in workers.items()}
    failures = {name: start.exception() for name, start in started.items()}
    rows: dict[str, Row] = {}
    for name, worker in workers.items():
        failure = failures[name] = failures[name] or (pending := worker.submit(_call, "measure")).exception()
        rows[name] = {"failed": repr(failure), "met": False} if failure else pending.result()
        theirs = rows.get(name.replace("-patched", "-unpatched"), {})
        if name.endswith("-patched") and "error" in rows[name] and "error" in theirs:
            is_right = rows[name]["swapped"] > 0 and rows[name]["error"] <= 2 * theirs["error"] + 1e-5
            rows[name]["met"] = is_right and rows[name]["total_ms"] < theirs["total_ms"]
        show(name, rows[name])
    sweeps = {name: worker for name, worker in workers.items() if name in SWEEPS and not failures[name]}
    for name, row in (memory(sweeps, device) if reads_memory and sweeps else {}).items():
        rows[name] = row
        show(name, row)
    for worker in workers.values():
        worker.shutdown(wait=False)
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help=f"parts of any of these names: {', '.join(PARTS)}")
    parser.add_argument("--no-memory", action="store_true", help="stop after the timed sizes")
    parser.add_argument("--device", choices=list(COUNTS), default="cuda", help="cpu tries it out at tiny sizes")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    if not (names := [name for name in PARTS if any(word in name for word in args.only)]):
        parser.error("--only matches no part; see --help for their names")

    os.environ["CUDA_CACHE_DISABLE"] = "1"
    rows = measure(names, args.device, not args.no_memory)
    if args.json:
        device = torch.cuda.get_device_name() if args.device == "cuda" else "cpu"
        lines = ",\n".join(json.dumps({"part": name} | row) for name, row in rows.items())
        args.json.write_text(f'{{"device": "{device}", "rows": [\n{lines}\n]}}\n')
    missed = [name for name, row in rows.items() if not row.get("met", True)]
    print(f"missed: {', '.join(missed)}" if missed else "every target is met")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
