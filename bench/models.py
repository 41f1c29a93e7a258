#!/usr/bin/env python3
"""Checks and times whole models under Inductor and under the backend `mvnorm`, with and without a CUDA graph."""

import argparse
import copy
import functools
import math
import statistics
import sys
import time
from multiprocessing.synchronize import RLock
from pathlib import Path

import torch
from torch import Tensor

# Unless the package is installed, it is the one that bindings/python/build-in-place.sh leaves in the checkout.
sys.path.append(str(Path(__file__).resolve().parent.parent / "bindings/python/python"))

import mvnorm.torch
from architectures import ARCHITECTURES, Architecture, made, step
from cases import Run
from harness import Comparison, Row, alone, capture, reporting, time_graphs
from rounds import in_rounds

BACKENDS = {"inductor": "inductor", "mvn": "mvnorm", "patched": "inductor"}
TOLERANCE = 0.1  # bf16 rounding, compounded over all the layers
ROUNDS, ROUND_US = 15, 50_000


def chosen(args: argparse.Namespace) -> list[Architecture]:
    return [each for each in ARCHITECTURES if not args.only or each.name in args.only]


def distance(tensors: tuple[Tensor, ...], originals: tuple[Tensor, ...]) -> float:
    """The larger relative L2 distance: of the results, or of all the gradients together."""
    pairs = [(ours.float(), theirs.float()) for ours, theirs in zip(tensors, originals, strict=True)]
    squares = torch.tensor([[(ours - theirs).square().sum(), theirs.square().sum()] for ours, theirs in pairs])
    sums = [part.sum(0) for part in (squares[:1], squares[1:]) if len(part)]
    return float(torch.stack([wrong / whole for wrong, whole in sums]).max().sqrt())


def compile_sides(architecture: Architecture, args: argparse.Namespace, device: str) -> tuple[dict[str, Run], Row]:
    """A side is wrong if it strays from eager PyTorch."""
    # Several models share one `forward`. Past this limit, `torch.compile` would run it eagerly.
    torch._dynamo.config.recompile_limit = len(ARCHITECTURES) * len(BACKENDS)
    row: Row = {"case": architecture.name, "target": architecture.target, "us": {}, "wall_us": {}, "failed": {}}
    row |= {"error": {}, "compile_s": {}}
    runs: dict[str, Run] = {}
    try:
        model, arguments = made(architecture, args.small, device)
        want = step(architecture, model, arguments)
    except Exception as error:  # Such as a missing library. The other models are still timed.
        return runs, row | {"failed": dict.fromkeys(args.sides, f"{type(error).__name__}: {error}")}
    for side in args.sides:
        own = copy.deepcopy(model) if side == "patched" else model
        if side == "patched":
            mvnorm.torch.patch(own)
        options = {"mvnorm.take_all": True} if side == "mvn" and (args.take_all or device == "cpu") else None
        compiled = torch.compile(own, backend=BACKENDS[side], dynamic=False, options=options)
        run, start = functools.partial(step, architecture, compiled, arguments), time.perf_counter()
        with reporting(row, side), mvnorm.torch.CompileReport() as report:
            got = run()
            row["compile_s"][side] = round(time.perf_counter() - start, 1)
            row["error"][side] = float(f"{distance(got, want):.2g}")
            if not row["error"][side] <= TOLERANCE:
                raise ValueError(f"the error is {row['error'][side]}, over {TOLERANCE}")
            runs[side] = run
        if side == "mvn":
            row["report"] = str(report)
    return runs, row


def prepare(architecture: Architecture, args: argparse.Namespace, gpu: RLock) -> tuple[dict[str, Run], Row]:
    runs, row = compile_sides(architecture, args, "cuda")
    with alone(gpu):
        for run in runs.values():
            run()
    return runs, row


def wall_microseconds(run: Run, calls: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        run()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e6 / calls


def measure(_: Architecture, runs: dict[str, Run], row: Row) -> None:
    calls = math.ceil(ROUND_US / max((wall_microseconds(run, 2) for run in runs.values()), default=1))
    walls = in_rounds(runs, ROUNDS, lambda side: wall_microseconds(runs[side], calls))
    row["wall_us"] = {side: round(statistics.median(times), 1) for side, times in walls.items()}
    captured = {}
    for side, run in runs.items():
        with reporting(row, side):
            captured[side] = capture([run], 1)
    samples = time_graphs({side: graph for side, (graph, _) in captured.items()}, 1)
    row["us"] = {side: round(statistics.median(times), 1) for side, times in samples.items()}


def report(rows: list[Row]) -> None:
    for row in rows:
        print(f"{row['case']}: {row.get('report', '')}")
    print(f"{'':25}graph, ms  speed-up  target  no graph  speed-up  compile, s  error")
    for row in rows:
        for side, seconds in row["compile_s"].items():
            graph, wall = (cells(row[key], side) for key in ("us", "wall_us"))
            target = f"{row['target']:8.2f}" if side == "mvn" else " " * 8
            print(f"{row['case']:14}{side:10}{graph}{target}{wall}{seconds:12.1f}  {row['error'].get(side)}")
        for side, why in row["failed"].items():
            print(f"{side} failed on {row['case']}: {why!r}")


def cells(times: dict[str, float], side: str) -> str:
    if side not in times:
        return " " * 20
    return f"{times[side] / 1e3:10.3f}" + (
        f"{times['inductor'] / times[side]:10.3f}" if "inductor" in times else " " * 10
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", choices=[each.name for each in ARCHITECTURES])
    parser.add_argument("--sides", nargs="*", default=["inductor", "mvn"], choices=list(BACKENDS))
    parser.add_argument("--take-all", action="store_true", help="have the backend decline nothing for speed's sake")
    parser.add_argument("--small", action="store_true", help="tiny models; without a GPU they are only checked")
    parser.add_argument("--workers", type=int, default=len(ARCHITECTURES))
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()

    if torch.cuda.is_available():
        rows, has_passed = Comparison(chosen, prepare, measure).run(args)
    elif args.small:
        rows = [compile_sides(architecture, args, "cpu")[1] for architecture in chosen(args)]
        has_passed = not any(row["failed"] for row in rows)
    else:
        parser.error("no GPU was found; --small runs on the CPU")
    report(rows)
    return int(not has_passed)


if __name__ == "__main__":
    sys.exit(main())
