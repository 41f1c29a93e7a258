"""What the comparisons share: timing in CUDA graphs, and workers that take turns on one GPU."""

import argparse
import functools
import json
import multiprocessing
import statistics
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.synchronize import Barrier, RLock
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch

from cases import Outputs, Run
from rounds import in_rounds

Row = dict[str, Any]  # one case's results, as `--json` saves them
Case = TypeVar("Case")
Prepared = TypeVar("Prepared")

PATIENCE_S = 400
COLD_BYTES = 512 << 20  # one replay touches this much, ten times an H100's L2


def cold_sets(least_bytes: int, most: int) -> int:
    """How many sets of buffers a replay needs to find none of them in L2."""
    return min(most, max(4, -(-COLD_BYTES // least_bytes)))


def copies(least_bytes: int, sets: int) -> dict[str, list[Run]]:
    """Two ways to read and write this many bytes in all. The quicker one is the yardstick."""
    pairs = [torch.randn(2, -(-least_bytes // 128) * 16, device="cuda") for _ in range(sets)]
    return {
        "memcpy": [functools.partial(p[1].copy_, p[0]) for p in pairs],
        "negate": [functools.partial(torch.neg, p[0], out=p[1]) for p in pairs],
    }


def note_times(row: Row, us: dict[str, float]) -> None:
    """`us` has the times of the implementations and of the `copies`."""
    row["us"], row["copy_us"] = us, min(us.pop("memcpy"), us.pop("negate"))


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

    def time(name: str) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graphs[name].replay()  # keeps the GPU busy while the timed replay is queued
        start.record()
        graphs[name].replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end) * 1000 / calls)

    return in_rounds(graphs, 11, time)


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


@dataclass(frozen=True)
class Comparison(Generic[Case, Prepared]):
    """Its functions are found by name in each worker, so they are those of a module."""

    chosen: Callable[[argparse.Namespace], Sequence[Case]]
    prepare: Callable[[Case, argparse.Namespace, RLock], tuple[Prepared, Row]]
    """Compiles and checks a case's implementations."""
    measure: Callable[[Case, Prepared, Row], None]

    def run(self, args: argparse.Namespace) -> tuple[list[Row], bool]:
        """Shares the cases out over processes. Gives their rows in order, and whether mvn has passed them all."""
        cases = len(self.chosen(args))
        count = min(args.workers, cases)
        context = multiprocessing.get_context("spawn")
        manager = context.Manager()
        results = manager.dict()
        shared = args, context.Barrier(count, timeout=PATIENCE_S), context.RLock(), results
        workers = [context.Process(target=self._work, args=(range(i, cases, count), *shared)) for i in range(count)]
        for process in workers:
            process.start()
        while alive := [process for process in workers if process.is_alive()]:
            alive[0].join(1)
            if any(process.exitcode for process in workers):
                for process in alive:
                    process.kill()

        rows: list[Row] = [row for _, row in sorted(results.items())]
        save(rows, args.json)
        return rows, len(rows) == cases and not any("mvn" in row["failed"] for row in rows)

    def _work(
        self, share: range, args: argparse.Namespace, together: Barrier, gpu: RLock, results: MutableMapping[int, Row]
    ) -> None:
        """Workers compile side by side, wait for each other, then time one at a time."""
        from torch._inductor.runtime.triton_heuristics import CachingAutotuner

        torch.cuda.set_stream(torch.cuda.Stream())
        CachingAutotuner.bench = alone(gpu)(CachingAutotuner.bench)  # so that torch.compile tunes on a quiet GPU
        cases, prepared = self.chosen(args), {}
        for index in share:
            prepared[index] = self.prepare(cases[index], args, gpu)
            torch.cuda.empty_cache()
        together.wait()
        with alone(gpu):
            for index, (implementations, row) in prepared.items():
                self.measure(cases[index], implementations, row)
                results[index] = row
                torch.cuda.empty_cache()
        together.wait()


def save(rows: list[Row], path: Path | None) -> None:
    if path:
        lines = ",\n".join(map(json.dumps, rows))
        path.write_text(f'{{"device": "{torch.cuda.get_device_name()}", "rows": [\n{lines}\n]}}\n')
