#!/usr/bin/env python3
"""Checks and times whole formulas under each compiler, between matmuls."""

import argparse
import functools
import inspect
import sys
from collections.abc import Callable
from multiprocessing.synchronize import RLock
from pathlib import Path
from statistics import geometric_mean

import torch

import formulas_by_hand
from cases import Run
from formulas import FORMULAS, Formula, Tensors
from harness import Comparison, Row, alone, cold_sets, copies, note_times, reporting, time_between_matmuls

Function = Callable[..., Tensors]

# In training, every other input needs a gradient.
CONSTANTS = {"cos", "sin", "keep"}

COMPILERS: dict[str, Callable[[Function], Function]] = {
    "torch": lambda function: function,
    "compile": functools.partial(torch.compile, dynamic=False, fullgraph=True),
    "tuned": functools.partial(torch.compile, dynamic=False, fullgraph=True, mode="max-autotune-no-cudagraphs"),
    "backend": functools.partial(torch.compile, dynamic=False, fullgraph=True, backend="mvnorm"),
    **formulas_by_hand.COMPILERS,
}


def arguments(formula: Formula) -> tuple[Tensors, Tensors]:
    """Fresh inputs and, for training, the gradients of the outputs."""
    with torch.device("cuda"):
        inputs = formula.make()
    if formula.group != "train":
        return inputs, ()
    gradients = tuple(torch.randn_like(y) for y in formula.function(*inputs))
    names = inspect.signature(formula.function).parameters
    return tuple(t.requires_grad_(name not in CONSTANTS) for name, t in zip(names, inputs, strict=True)), gradients


def step(function: Function, inputs: Tensors, gradients: Tensors) -> Tensors:
    outputs = function(*inputs)
    if not gradients:
        return outputs
    return *outputs, *torch.autograd.grad(outputs, [t for t in inputs if t.requires_grad], gradients)


def error(formula: Formula, function: Function, inputs: Tensors, gradients: Tensors) -> float:
    """The largest relative L2 error of any result, against the formula on float64 inputs."""
    wide = tuple(t.detach().double().requires_grad_(t.requires_grad) for t in inputs)
    want = formula.dequantize(*step(formula.function, wide, tuple(g.double() for g in gradients)))
    got = formula.dequantize(*step(function, inputs, gradients))
    errors = [(g.double() - w).norm() / w.norm() for g, w in zip(got, want, strict=True)]
    return float(torch.stack(errors).detach().max())


def prepare(formula: Formula, args: argparse.Namespace, gpu: RLock) -> tuple[dict[str, Function], Row]:
    """Compiles each; one is wrong if it strays twice as far as eager PyTorch, and further than a bf16 rounding."""
    with alone(gpu):
        call = arguments(formula)
        limit = max(2 * error(formula, formula.function, *call), 4e-3)
    functions = {}
    row: Row = {"case": formula.name, "group": formula.group, "us": {}, "error": {}, "failed": {}}
    for name in args.compilers:
        with reporting(row, name):
            function = COMPILERS[name](formula.function)
            step(function, *call)
            with alone(gpu):
                row["error"][name] = float(f"{error(formula, function, *call):.2g}")
                torch.cuda.empty_cache()
            if not row["error"][name] <= limit:
                raise ValueError(f"the error is {row['error'][name]}, over {limit:.2g}")
            functions[name] = function
    return functions, row


def least_bytes(formula: Formula) -> int:
    inputs, _ = arguments(formula)
    if formula.moves:
        return formula.moves * int(inputs[0].nbytes)
    return sum(t.nbytes for t in (*inputs, *formula.function(*inputs)))


def measure(formula: Formula, functions: dict[str, Function], row: Row) -> None:
    hot, size = formula.group == "decode", least_bytes(formula)
    sets = [arguments(formula) for _ in range(1 if hot else cold_sets(size, 64))]
    runs: dict[str, list[Run]] = {
        name: [functools.partial(step, function, *call) for call in sets] for name, function in functions.items()
    }
    note_times(row, time_between_matmuls(runs | copies(size, len(sets)), 200 if hot else len(sets), hot))


def chosen(args: argparse.Namespace) -> list[Formula]:
    return [f for f in FORMULAS if not args.only or {f.name, f.group} & set(args.only)]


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

    rows, has_passed = Comparison(chosen, prepare, measure).run(args)
    report(rows, args.compilers)
    return int(not has_passed)


if __name__ == "__main__":
    sys.exit(main())
