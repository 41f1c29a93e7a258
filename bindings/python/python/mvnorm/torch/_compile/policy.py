"""When to leave a norm to Inductor.

Both are bound by memory. A formula moves its tensors' bytes once, and Inductor takes a *lead* times as long for them.
But a formula's tensors must lie in memory, where Inductor could have passed them on in registers.
"""

import math
from collections.abc import Callable, Iterable, Iterator

from torch import Tensor, fx

from mvnorm.torch._match import Match, Port
from mvnorm.torch._match.calls import example
from mvnorm.torch._match.program import Program, Step
from mvnorm.torch._signature import usual

_VECTOR_BYTES = 16
_SMALL_BYTES = 4 << 20
# A kernel that moves no more than this is over before the host has launched the next.
_HOST_BOUND_BYTES = 1 << 20
# A lead above this comes from launching fewer kernels than Inductor, which spares the host too.
_SLIGHT_LEAD = 1.1
_LONG_SET = 1 << 16

# Inductor's time over mvn's on an H100, a little under that of the benchmarks' cases that each comment names.
_LEADS: list[tuple[float, Callable[[Match], bool]]] = [
    (2.1, lambda match: match.groups is not None),  # planar, interleaved and image
    (1.7, lambda match: "rotate" in match.operations),  # qk-rope, rope-pairs
    (1.4, lambda match: len(match.axes) > 1 and not _has_rows(match)),  # style-nhwc, onnx-default
    (1.3, lambda match: "amax" in match.operations),  # fp8-blocks, fp8-rows
    (1.3, lambda match: not _is_aligned(match)),  # odd-1001, odd-5119
    (1.2, lambda match: not _has_rows(match)),  # cross-channel, video-rms
    (1.2, lambda match: _set_size(match) >= _LONG_SET),  # long
    (1.2, lambda match: match.has_gradient),  # backward, train
    (1.1, lambda match: any(_differs_between_sets(match, port) for port in match.inputs.values())),  # adaln
    (1.1, lambda match: sum(map(_bytes, _ports(match))) <= _SMALL_BYTES),  # decode
    (1.05, lambda match: _set_size(match).bit_count() > 1),  # swin, qwen-7b: Triton's blocks are powers of two
]

# Inductor fuses nothing into the operators whose names hold these.
_LIBRARIES = ("mm", "convolution", "attention", "fft", "cudnn", "linalg_solve")


def objection(match: Match, has_cuda_graphs: bool) -> str | None:
    """Why Inductor should have it, if it should."""
    if not is_on_a_gpu(match):
        return "is not on an NVIDIA GPU"
    lead = max((lead for lead, holds in _LEADS if holds(match)), default=1.0)
    if lead == 1:
        return "is on rows of a power of two with pointwise neighbours, where Inductor is as fast"
    moved, lost = sum(map(_bytes, _ports(match))), dict(_lost_fusions(match))
    if moved <= _HOST_BOUND_BYTES and lead <= _SLIGHT_LEAD and not has_cuda_graphs and _feeds_a_library(match):
        return "is too small to repay the host's time for its tensors, unless the mode has CUDA graphs"
    if moved + 2 * sum(map(_bytes, lost)) >= lead * moved:
        return f"would not repay what Inductor saves by fusing it with {next(iter(lost.values()))}"
    return None


def is_on_a_gpu(match: Match) -> bool:
    return bool(example(match.lead.node).is_cuda)


def _ports(match: Match) -> list[Port]:
    return [*match.inputs.values(), *(ports[0] for ports in match.outputs.values())]


def _bytes(port: Port) -> int:
    tensor: Tensor = example(port.node)
    return int(_elements(tensor) * tensor.itemsize)


def _elements(tensor: Tensor) -> int:
    return int(math.prod(map(usual, tensor.shape)))


def _elements_shown(view: Step) -> int:
    return sum(_elements(example(node)) for node in view.results if node.users)


def _size(match: Match, axis: int) -> int:
    return usual(match.shape[axis], example(match.lead.node).fake_mode.shape_env)


def _set_size(match: Match) -> int:
    return int(math.prod(_size(match, axis) for axis in match.axes) // (match.groups or 1))


def _has_rows(match: Match) -> bool:
    """Whether each set is one run of memory."""
    return {*match.lead.outwards[: len(match.axes)]} == {*match.axes}


def _is_aligned(match: Match) -> bool:
    """Whether vectors fit the run of adjacent elements that lie alike in the sets and in every input."""

    def kind(axis: int) -> list[bool]:
        return [axis in match.axes, *(port.shape[axis] == 1 for port in match.inputs.values())]

    lead, run = match.lead, 1
    for axis in lead.outwards:
        if kind(axis) != kind(lead.outwards[0]):
            break
        run *= _size(match, axis)
    return bool(run * example(lead.node).itemsize % _VECTOR_BYTES == 0)


def _differs_between_sets(match: Match, port: Port) -> bool:
    """Whether a broadcast input, such as a modulation, is not the same for all the sets."""
    varying = {*port.outwards}
    return port.shape != match.shape and bool(varying & {*match.axes}) and not varying <= {*match.axes}


def _feeds_a_library(match: Match) -> bool:
    """Whether it is one of a model's layers, between which Inductor reuses buffers and recomputes residual sums."""
    later = (step for port, *_ in match.outputs.values() for step in _outside_readers(match, port.node))
    return any(step.operators and not _is_fused(step) for step in later)


def _lost_fusions(match: Match) -> Iterator[tuple[Port, str]]:
    """The tensors that only the formula would make Inductor write and read again, each with the reason."""
    region, lead = match.region, match.lead
    program = region.program
    for port in match.inputs.values():
        node = _viewed(program, port.node)
        maker, others = program.step_of[node], [*_outside_readers(match, node)]
        if port.shape == match.shape and _is_fused(maker) and not maker.terms and all(map(_is_fused, others)):
            yield port, _name(maker)
    for port, *_ in match.outputs.values():
        later, users = [*_outside_readers(match, port.node)], region.outsiders(port.node)
        # A pointwise reader that the formula left waits for something else, so Inductor stores the tensor too.
        if later and all(_is_fused(step) and not step.terms for step in later):
            yield port, _name(later[0])
        elif all(map(only_views, users)) and 2 * sum(map(_elements_shown, users)) <= _elements(example(port.node)):
            yield port, "a slice"
    # Inductor chooses the layouts of images itself, and PyTorch's say nothing about those.
    for port in _ports(match) if len(match.axes) == 1 else ():
        if port.shape == match.shape and port.outwards[0] != lead.outwards[0]:
            yield port, "a transposition"


def only_views(step: Step) -> bool:
    return all(operator.is_view for operator in step.operators) and bool(step.operators or step.terms)


def _only_moves(step: Step) -> bool:
    """Inductor drops a copy, such as the one that dropout makes in inference, or fuses it."""
    return step.is_view or only_views(step)


def _viewed(program: Program, node: fx.Node) -> fx.Node:
    step = program.step_of[node]
    return _viewed(program, step.nodes[0].all_input_nodes[0]) if _only_moves(step) else node


def readers(program: Program, node: fx.Node, passes: Callable[[Step], bool]) -> Iterable[Step]:
    """The steps that use a node, directly or through those that `passes` holds for."""
    for user in node.users:
        step = program.step_of[user]
        yield from readers(program, user, passes) if passes(step) else [step]


def _outside_readers(match: Match, node: fx.Node) -> Iterable[Step]:
    return (step for step in readers(match.region.program, node, _only_moves) if step not in match.region.members)


def _is_fused(step: Step) -> bool:
    """Whether Inductor writes its own kernel for it."""
    names = [operator.overloadpacket.__name__ for operator in step.operators]
    return bool(names) and not any(part in name for name in names for part in _LIBRARIES)


def _name(step: Step) -> str:
    target = step.nodes[0].target
    return target if isinstance(target, str) else str(getattr(target, "__name__", target))
