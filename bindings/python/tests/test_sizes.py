"""Sizes that change from call to call, on the workloads of the benchmark. As a script, it runs on the stand-in."""

import ctypes
import json
import math
import multiprocessing
import random
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from exact import assert_near
from torch import Tensor
from torch.nn import functional

import mvnorm.torch
from mvnorm import _native
from mvnorm.torch import _formula_steps, _plain, _steps

sys.path.append(str(Path(__file__).parents[3] / "bench"))

import changing
from changing import Norm, Workload

WORKLOADS = changing.WORKLOADS | {
    "batch": replace(
        changing.WORKLOADS["image"],
        ranges=(range(2, 257),),
        x=lambda dense, batch: dense(batch, 512, 8, 8),
        options=lambda x, w, b: mvnorm.torch.batch_norm(x, None, None, w, b, True),
        formula=lambda x, w, b: mvnorm.torch.batch_norm(x, w.detach().clone(), b.detach().clone(), w, b, True),
        pytorch=lambda x, w, b: functional.batch_norm(x, None, None, w, b, True),
    )
}
SWEEPS = [(name, spelling) for name in WORKLOADS for spelling in ("options", "formula")]
every_sweep = pytest.mark.parametrize(("name", "spelling"), SWEEPS)


def random_sizes(workload: Workload, count: int) -> list[tuple[int, ...]]:
    """Short ones are as likely as long ones, on a scale of logarithms."""
    draw = random.Random(0).uniform
    bounds = [(math.log(sizes.start), math.log(sizes.stop)) for sizes in workload.ranges]
    drawn = [tuple([int(math.exp(draw(*bound))) for bound in bounds]) for _ in range(20 * count)]
    return list(dict.fromkeys(drawn))[:count]


def inputs(workload: Workload, size: Sequence[int], make: Callable[..., Tensor], device: str) -> list[Tensor]:
    def dense(*shape: int) -> Tensor:
        return make(shape, device=device, dtype=torch.bfloat16)

    tensors = workload.x(dense, *size), dense(*workload.parameters), dense(*workload.parameters)
    return [tensor.requires_grad_() for tensor in tensors]


def results(norm: Norm, leaves: list[Tensor], make_dy: Callable[[Tensor], Tensor]) -> list[Tensor]:
    """y in inference and in training, and the gradients."""
    with torch.no_grad():
        inferred = norm(*leaves)
    y = norm(*leaves)
    gradients = torch.autograd.grad(y, leaves, make_dy(y), allow_unused=True)
    return [inferred, y, *(gradient for gradient in gradients if gradient is not None)]


def launches(order: slice) -> dict[str, tuple[int, dict[str, int]]]:
    """For each sweep, how many kernels it has compiled, and a hash of each size's launches."""
    import on_stand_in

    _steps.LIBRARY = _formula_steps.LIBRARY = on_stand_in.on_gpu()
    _plain._normalize_rows = lambda *_: None
    digest, found = ctypes.c_uint64.in_dll(on_stand_in.DRIVER, "DIGEST"), {}
    for name, spelling in SWEEPS:
        workload, before, digests = WORKLOADS[name], _native.compiled_kernels(), {}
        for size in random_sizes(workload, 100)[order]:
            digest.value = 0
            results(getattr(workload, spelling), inputs(workload, size, torch.empty, "cpu"), torch.empty_like)
            digests[str(size)] = digest.value
        found[f"{name} {spelling}"] = _native.compiled_kernels() - before, digests
    return found


@pytest.fixture(scope="module")
def launched(stand_in: Callable[..., str]) -> list[dict]:
    return json.loads(stand_in("test_sizes.py"))


@every_sweep
def test_a_few_kernels_serve_all_sizes(launched: list[dict], name: str, spelling: str) -> None:
    kernels, digests = launched[0][f"{name} {spelling}"]
    assert len(digests) == 100
    # They are for three steps: inference, and both passes of training. Sets of any length need the most.
    assert 0 < kernels <= 3 * {"audio": 10, "image": 5, "batch": 5}.get(name, 4)


@every_sweep
def test_launches_do_not_depend_on_earlier_sizes(launched: list[dict], name: str, spelling: str) -> None:
    (_, all_sizes), (_, some_backwards) = (run[f"{name} {spelling}"] for run in launched)
    assert len(some_backwards) == 10
    assert 0 not in some_backwards.values()
    assert some_backwards.items() <= all_sizes.items()


def seeded_results(name: str, spelling: str, size: Sequence[int], dtype: torch.dtype = torch.bfloat16) -> list[Tensor]:
    def make_dy(y: Tensor) -> Tensor:
        # The values do not depend on y's layout, which PyTorch chooses differently.
        return torch.empty_like(y).copy_(torch.randn(y.shape, device="cuda", dtype=torch.bfloat16))

    torch.manual_seed(0)
    leaves = [leaf.to(dtype) for leaf in inputs(WORKLOADS[name], size, torch.randn, "cuda")]
    return results(getattr(WORKLOADS[name], spelling), leaves, make_dy)


@pytest.mark.gpu
@every_sweep
def test_every_size_agrees_with_pytorch(name: str, spelling: str) -> None:
    ends = [tuple([sizes[end] for sizes in WORKLOADS[name].ranges]) for end in (0, 1, -1)]
    for size in ends + random_sizes(WORKLOADS[name], 40):
        ours, theirs = seeded_results(name, spelling, size), seeded_results(name, "pytorch", size, torch.float64)
        for pair in zip(ours, theirs, strict=True):
            assert_near(*pair)


def bits(order: slice) -> dict[tuple, list[int]]:
    def checksum(tensor: Tensor) -> int:
        words = tensor.detach().flatten().view(torch.int16).long()
        return int((words * torch.arange(1, 2 * len(words), 2, device="cuda")).sum())

    calls = [(*sweep, size) for sweep in SWEEPS for size in random_sizes(WORKLOADS[sweep[0]], 12)]
    return {call: [checksum(tensor) for tensor in seeded_results(*call)] for call in calls[order]}


@pytest.mark.gpu
def test_bits_do_not_depend_on_earlier_sizes() -> None:
    with multiprocessing.get_context("spawn").Pool(1) as fresh:
        backwards = fresh.apply_async(bits, [slice(None, None, -1)])
        assert bits(slice(None)) == backwards.get(timeout=300)


@pytest.mark.gpu
def test_each_size_can_be_captured_on_its_first_call() -> None:
    """No other test has this many channels, so the kernels are compiled during the captures."""
    weight, captured, before = torch.randn(88, device="cuda"), [], _native.compiled_kernels()
    for frames in 7, 300, 5001, 70_000:
        x, graph = torch.empty(1, 88, frames, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            captured.append((graph, x, mvnorm.torch.group_norm(x, 4, weight)))
    assert _native.compiled_kernels() > before + 1
    _native.clear_cache()
    for graph, x, y in captured:
        x.normal_()
        graph.replay()
        assert_near(y, functional.group_norm(x.double(), 4, weight.double()))


if __name__ == "__main__":
    # Each order starts with nothing planned and nothing compiled.
    with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
        print(json.dumps(pool.map(launches, [slice(None), slice(None, None, -10)], chunksize=1)))
