"""What the comparisons share: timing in CUDA graphs, and workers that take turns on one GPU."""

import argparse
import functools
import json
import multiprocessing
import random
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from multiprocessing.synchronize import RLock
from typing import Any

import torch

from cases import Outputs, Run

Row = dict[str, Any]  # one case's results, as in h100.json

PATIENCE_S = 400
COLD_BYTES = 512 << 20  # one replay touches this much, ten times an H100's L2


def capture(
    runs: Sequence[Run], calls: int, hot: bool = False, between: Callable[[], object] = lambda: None
) -> tuple[torch.cuda.CUDAGraph, list[Outputs]]:
    """A graph that cycles through `runs`. Cold outputs are kept so that no call reuses a cached buffer."""
    runs[0]()
    between()
    graph = torch.cuda.CUDAGraph()
    outputs: list[Outputs] = []
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        for i in range(calls):
            if hot:
                outputs.clear()
            between()
            outputs.append(runs[i % len(runs)]())
    return graph, outputs


def time_graphs(graphs: dict[str, torch.cuda.CUDAGraph], calls: int) -> dict[str, list[float]]:
    """Microseconds a call, over rounds in shuffled order."""
    samples: dict[str, list[float]] = {name: [] for name in graphs}
    for _ in range(11):
        for name in random.sample(list(graphs), len(graphs)):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            graphs[name].replay()  # keeps the GPU busy while the timed replay is queued
            start.record()
            graphs[name].replay()
            end.record()
            end.synchronize()
            samples[name].append(start.elapsed_time(end) * 1000 / calls)
    return samples


def time_between_matmuls(runs: Mapping[str, Sequence[Run]], calls: int, hot: bool) -> dict[str, float]:
    """Microseconds that a call adds to a chain of matmuls, where it cannot overlap its own next launch."""
    a, b = (torch.randn(rows, 1024, device="cuda", dtype=torch.bfloat16) for rows in (64, 1024))
    between = functools.partial(torch.mm, a, b, out=a @ b)
    every_run: dict[str, Sequence[Run]] = {**runs, "none": [lambda: ()]}
    captured = {name: capture(run, calls, hot, between) for name, run in every_run.items()}
    samples = time_graphs({name: graph for name, (graph, _) in captured.items()}, calls)
    matmuls = statistics.median(samples.pop("none"))
    return {name: round(statistics.median(times) - matmuls, 3) for name, times in samples.items()}


@contextmanager
def alone(gpu: RLock) -> Iterator[None]:
    """Keeps the other workers' heavy work off the GPU."""
    if not gpu.acquire(timeout=PATIENCE_S):
        raise SystemExit("another worker died holding the GPU")
    try:
        yield
        torch.cuda.synchronize()
    finally:
        gpu.release()


@contextmanager
def reporting(row: Row, name: str) -> Iterator[None]:
    """An implementation that fails or is wrong is reported, and has no time."""
    try:
        yield
    except Exception as error:
        row["failed"][name] = f"{type(error).__name__}: {error}"[:200]
        row["us"].pop(name, None)


def run_workers(worker: Callable[..., None], names: list[str], args: argparse.Namespace) -> list[Row]:
    """Shares the cases out over processes, and gives their rows in order. It also saves them, if `args.json` is set."""
    count = min(args.workers, len(names))
    context = multiprocessing.get_context("spawn")
    manager = context.Manager()
    results = manager.list()
    shared = args, context.Barrier(count, timeout=PATIENCE_S), context.RLock(), results
    workers = [context.Process(target=worker, args=(slice(i, None, count), *shared)) for i in range(count)]
    for process in workers:
        process.start()
    while alive := [process for process in workers if process.is_alive()]:
        alive[0].join(1)
        if any(process.exitcode for process in workers):
            for process in alive:
                process.kill()

    rows: list[Row] = sorted(results, key=lambda row: names.index(row["case"]))
    if args.json:
        lines = ",\n".join(map(json.dumps, rows))
        args.json.write_text(f'{{"device": "{torch.cuda.get_device_name()}", "rows": [\n{lines}\n]}}\n')
    return rows
