"""Runs a function on several ranks, and tells what it ran there. All tests share the processes, which start slowly."""

import multiprocessing
import os
import re
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any

import pytest
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.utils._python_dispatch import TorchDispatchMode

RANKS = 4
# Before the ranks are forked. mvnorm comes first, so that its rules have to follow DTensor's import.
_IMPORTED_ONCE = ["mvnorm.torch", "torch.distributed.fsdp", "torch._inductor.compile_fx", "networkx", "pytest"]

Run = Callable[..., None]


def _end_with_the_tests() -> None:
    multiprocessing.parent_process().join()
    os._exit(1)


def _join(rank: int, store: str) -> None:
    threading.Thread(target=_end_with_the_tests, daemon=True).start()
    torch.set_num_threads(1)
    store = dist.FileStore(store, RANKS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=timedelta(minutes=2))


@cache
def _processes() -> tuple[list[ProcessPoolExecutor], tempfile.TemporaryDirectory]:
    context, folder = multiprocessing.get_context("forkserver"), tempfile.TemporaryDirectory()
    context.set_forkserver_preload(_IMPORTED_ONCE)
    return [ProcessPoolExecutor(1, context, _join, (rank, f"{folder.name}/store")) for rank in range(RANKS)], folder


def _seeded(case: Callable[..., None], *arguments: Any) -> None:
    torch.manual_seed(0)
    case(*arguments)


def on_gloo(case: Callable[..., None], *arguments: Any) -> None:
    """On four processes that talk over loopback."""
    runs = [process.submit(_seeded, case, *arguments) for process in _processes()[0]]
    if errors := [error for run in runs if (error := run.exception())]:
        # The ranks may be out of step now. One that only waited for another has less to say.
        _processes.cache_clear()
        raise min(errors, key=lambda error: "Timed out" in str(error))


def on_nccl(case: Callable[..., None], *arguments: Any) -> None:
    """On one rank, which is this process."""
    torch.cuda.set_device(0)
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        _seeded(case, *arguments)
    finally:
        mesh.cache_clear()
        torch.compiler.reset()
        dist.destroy_process_group()


on_both = pytest.mark.parametrize("run", [on_gloo, pytest.param(on_nccl, marks=pytest.mark.gpu)])


def device() -> str:
    return "cuda" if dist.get_backend() == "nccl" else "cpu"


@cache
def mesh(dimensions: int = 1) -> DeviceMesh:
    ranks = dist.get_world_size()
    shape = (ranks,) if dimensions == 1 else (min(ranks, 2), max(ranks // 2, 1))
    return init_device_mesh(device(), shape, mesh_dim_names=("outer", "inner")[-dimensions:])


def random(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """The same on every rank."""
    return torch.randn(shape).to(device(), dtype)


class Work:
    """The operators that ran on this rank's own tensors."""

    def __init__(self) -> None:
        self.operators: list[str] = []
        self.sent: list[int] = []
        """The bytes that this rank gave to each collective."""

    def note(self, name: str, first: Any) -> None:
        self.operators.append(name)
        if re.match(r"_c10d_functional::(all|reduce)|_dtensor::", name):
            self.sent.append(first.numel() * first.itemsize)

    def assert_is_mvns(self, *operators: str) -> None:
        assert not [name for name in self.operators if re.match(r"aten::.*(_norm|var_mean|mean)", name)], self.operators
        assert {f"mvnorm::{name}" for name in operators} <= set(self.operators), self.operators


class _Watcher(TorchDispatchMode):
    def __init__(self, work: Work) -> None:
        super().__init__()
        self.work = work

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> object:
        if any(kind.__name__ in ("DTensor", "AsyncCollectiveTensor") for kind in types):
            return NotImplemented
        self.work.note(func.name(), args[0] if args else None)
        return func(*args, **(kwargs or {}))


@contextmanager
def watched() -> Iterator[Work]:
    with _Watcher(work := Work()):
        yield work


def compiled(function: Callable[..., Any], work: Work, **options: Any) -> Callable[..., Any]:
    """`work` gets the operators of the graphs. Inductor would take too long on four ranks."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.aot_autograd import make_boxed_func

    def note(graph: torch.fx.GraphModule, _inputs: list[Any]) -> Any:
        for node in graph.graph.nodes:
            if isinstance(node.target, torch._ops.OpOverload):
                first = node.args[0] if node.args else None
                work.note(node.target.name(), first.meta.get("val") if isinstance(first, torch.fx.Node) else first)
        return make_boxed_func(graph.forward)

    return torch.compile(function, backend=aot_autograd(fw_compiler=note), fullgraph=True, **options)
