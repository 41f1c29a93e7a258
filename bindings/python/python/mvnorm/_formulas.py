"""What a formula's text and inputs say about its outputs, for any library."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from mvnorm._native import Error, Formula
from mvnorm._options import Options

INPUT_TYPES = {"float16": "f16", "bfloat16": "bf16", "float32": "f32", "bool": "u8", "uint8": "u8"}
OUTPUT_TYPES = {
    "f16": "float16", "bf16": "bfloat16", "f32": "float32", "i8": "int8",
    "f8e4m3": "float8_e4m3fn", "f8e5m2": "float8_e5m2",
}  # fmt: skip

# An array's name, its type as libraries spell it, its shape, and its strides if they are known.
Form = tuple[str, str, tuple[int, ...], tuple[int, ...] | None]


class Output(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    order: tuple[int, ...]
    """Its axes as they lie in memory, from the outermost."""


@lru_cache(maxsize=256)
def parse(text: str) -> Formula:
    return Formula(text)


def names(text: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Of the inputs and of the outputs, in the order of the text."""
    if not isinstance(text, str):
        raise TypeError(f"the formula is a {type(text).__name__}; pass its text")
    inputs, outputs = parse(text).names()
    return tuple(inputs), tuple(outputs)


# Has torch.compile call it, and not trace it.
vars(names)["_dynamo_marked_constant"] = True


def check_names(text: str, inputs: object, out: object) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Returns the formula's `names`."""
    wanted, written = names(text)
    for keyword, given, known in ("inputs", inputs, wanted), ("out", out, written):
        if not isinstance(given, Mapping):
            raise TypeError(f"{keyword} is a {type(given).__name__}; pass a mapping from names to arrays")
        for name in given:
            if name not in known:
                raise Error(f"{keyword} has {name!r}, which is none of {', '.join(known)}; drop it, or correct it")
        for name in wanted if keyword == "inputs" else ():
            if name not in given:
                raise Error(f"{name} is an input of the formula, and is missing from inputs; pass it")
    return wanted, written


def outputs(
    text: str, options: Options, forms: tuple[Form, ...], shapes: Mapping[str, Sequence[int]]
) -> tuple[tuple[int, ...], list[Output]]:
    """The formula's shape and its outputs. Sizes come from `shapes`, so a compiler's symbols pass through."""
    sources, order, described = _describe(text, options, forms)
    whole = tuple([shapes[name][axis] for name, axis in sources])
    found = []
    for name, dtype, block in described:
        if block is None:
            shape = options.sets(whole, keep_axes=True)
            found.append(Output(name, OUTPUT_TYPES[dtype], shape, tuple(range(len(shape)))))
        else:
            found.append(Output(name, OUTPUT_TYPES[dtype], (*whole[:-1], whole[-1] // block), order))
    return whole, found


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    strides, stride = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], stride = stride, stride * shape[axis]
    return tuple(strides)


@lru_cache(maxsize=256)
def _describe(
    text: str, options: Options, forms: tuple[Form, ...]
) -> tuple[list[tuple[str, int]], tuple[int, ...], list[tuple[str, str, int | None]]]:
    """An input and its axis for each size of the formula's shape, the order of those axes, and the outputs."""
    for name, dtype, *_ in forms:
        if dtype not in INPUT_TYPES:
            raise Error(f"{name} cannot be {dtype}; use float16, bfloat16, float32, or bool or uint8 for a mask")
    whole, described = parse(text).describe(options, [(n, INPUT_TYPES[dtype], shape) for n, dtype, shape, _ in forms])
    # With groups, a 1-D input runs along the channels, and not along the last axis.
    shapes = [(name, shape) for name, _, shape, _ in forms if options.groups is None or len(shape) > 1]
    sources = [
        next((name, axis) for name, shape in shapes if len(shape) >= -axis and shape[axis] == whole[axis])
        for axis in range(-len(whole), 0)
    ]
    strides = next((strides for _, _, shape, strides in forms if list(shape) == whole), None)
    return sources, memory_order(whole, strides), described


def memory_order(shape: Sequence[int], strides: Sequence[int] | None) -> tuple[int, ...]:
    """An axis that is broadcast or has one element keeps its place."""
    if strides is None or 0 in shape:
        return tuple(range(len(shape)))
    walked = [axis for axis, size in enumerate(shape) if size > 1 and strides[axis]]
    outermost_first = iter(sorted(walked, key=lambda axis: -abs(strides[axis])))
    return tuple(next(outermost_first) if axis in walked else axis for axis in range(len(shape)))
