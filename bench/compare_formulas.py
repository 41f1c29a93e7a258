#!/usr/bin/env python3
"""Checks and times whole formulas under each compiler, between matmuls."""

import argparse
import functools
import sys
from collections.abc import Callable
from multiprocessing.managers import ListProxy
from multiprocessing.synchronize import Barrier, RLock
from pathlib import Path
from statistics import geometric_mean

import torch
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

import formulas_by_hand
from cases import Run
from formulas import FORMULAS, Formula, Tensors
from harness import COLD_BYTES, Row, alone, reporting, run_workers, time_between_matmuls

Function = Callable[..., Tensors]

COMPILERS: dict[str, Callable[[Function], Function]] = {
    "torch": lambda function: function,
    "compile": functools.partial(torch.compile, dynamic=False, fullgraph=True),
    "tuned": functools.partial(torch.compile, dynamic=False, fullgraph=True, mode="max-autotune-no-cudagraphs"),
    **formulas_by_hand.COMPILERS,
}


def arguments(formula: Formula) -> Tensors:
    with torch.device("cuda"):
        return formula.make()


def error(formula: Formula, function: Function, inputs: Tensors) -> float:
    """The largest relative L2 error of any result, against the formula on float64 inputs."""
    want = formula.dequantize(*formula.function(*(t.double() for t in inputs)))
    got = formula.dequantize(*function(*inputs))
    return max(float((g.double() - w).norm() / w.norm()) for g, w in zip(got, want, strict=True))


def prepare(formula: Formula, compilers: list[str], gpu: RLock) -> tuple[dict[str, Function], Row]:
    """Compiles each; one is wrong if it strays twice as far as eager PyTorch, and further than a bf16 rounding."""
    with alone(gpu):
        inputs = arguments(formula)
        limit = max(2 * error(formula, formula.function, inputs), 4e-3)
    functions = {}
    row: Row = {"case": formula.name, "group": formula.group, "us": {}, "error": {}, "failed": {}}
    for name in compilers:
        with reporting(row, name):
            function = COMPILERS[name](formula.function)
            function(*inputs)
            with alone(gpu):
                row["error"][name] = float(f"{error(formula, function, inputs):.2g}")
                torch.cuda.empty_cache()
            if not row["error"][name] <= limit:
                raise ValueError(f"the error is {row['error'][name]}, over {limit:.2g}")
            functions[name] = function
    return functions, row


def measure(formula: Formula, functions: dict[str, Function], row: Row) -> None:
    hot, inputs = formula.group == "decode", arguments(formula)
    least_bytes = sum(t.nbytes for t in (*inputs, *formula.function(*inputs)))
    count = 1 if hot else min(64, max(4, -(-COLD_BYTES // least_bytes)))
    sets = [arguments(formula) for _ in range(count)]
    pairs = [torch.randn(2, -(-least_bytes // 128) * 16, device="cuda") for _ in range(count)]
    runs: dict[str, list[Run]] = {name: [functools.partial(f, *s) for s in sets] for name, f in functions.items()}
    runs["memcpy"] = [functools.partial(p[1].copy_, p[0]) for p in pairs]
    runs["negate"] = [functools.partial(torch.neg, p[0], out=p[1]) for p in pairs]
    row["us"] = time_between_matmuls(runs, 200 if hot else count, hot)
    row["copy_us"] = min(row["us"].pop("memcpy"), row["us"].pop("negate"))


def chosen(args: argparse.Namespace) -> list[Formula]:
    return [f for f in FORMULAS if not args.only or {f.name, f.group} & set(args.only)]


def worker(share: slice, args: argparse.Namespace, together: Barrier, gpu: RLock, results: "ListProxy[Row]") -> None:
    """Workers compile side by side, wait for each other, then time one at a time."""
    torch.cuda.set_stream(torch.cuda.Stream())
    CachingAutotuner.bench = alone(gpu)(CachingAutotuner.bench)  # so that torch.compile tunes on a quiet GPU
    prepared = [(formula, *prepare(formula, args.compilers, gpu)) for formula in chosen(args)[share]]
    together.wait()
    with alone(gpu):
        for formula, functions, row in prepared:
            measure(formula, functions, row)
            results.append(row)
            torch.cuda.empty_cache()
    together.wait()


def report(rows: list[Row], names: list[str]) -> None:
    print(f"{'microseconds':20}{'copy':>8}" + "".join(f"{name:>10}" for name in names))
    for row in rows:
        cells = (f"{row['us'][name]:10.2f}" if name in row["us"] else f"{'FAIL':>10}" for name in names)
        print(f"{row['case']:20}{row['copy_us']:8.2f}" + "".join(cells))
    for group in dict.fromkeys(row["group"] for row in rows):
        copies = ([r["us"][n] / r["copy_us"] for r in rows if r["group"] == group and n in r["us"]] for n in names)
        print(f"{group + ', in copies':28}" + "".join(f"{geometric_mean(c):10.2f}" if c else " " * 10 for c in copies))
    for row in rows:
        for name, why in row["failed"].items():
            print(f"{name} failed on {row['case']}: {why!r}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", help="formula or group names")
    parser.add_argument("--compilers", nargs="*", default=list(COMPILERS), choices=list(COMPILERS))
    parser.add_argument("--workers", type=int, default=14)
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()

    names = [formula.name for formula in chosen(args)]
    rows = run_workers(worker, names, args)
    report(rows, args.compilers)
    return int(len(rows) < len(names) or any("mvn" in row["failed"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
