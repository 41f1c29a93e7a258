"""Makes a graph with formulas cheap to run eagerly, by taking its calls round PyTorch's dispatcher."""

import inspect
import operator
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.nn import functional

from mvnorm._options import Options
from mvnorm.torch._batch_norm import APPLIES_STATISTICS, batch_norm
from mvnorm.torch._compile.launch import laid_out
from mvnorm.torch._compile.report import Note, place_of
from mvnorm.torch._dispatch import is_direct
from mvnorm.torch._evaluate import directly
from mvnorm.torch._match.calls import example
from mvnorm.torch._match.terms import FLOATS, shape_of
from mvnorm.torch._modes import is_recording
from mvnorm.torch._plain import over_last_axes, takes
from mvnorm.torch._replay import replayed

_EVALUATE, _RESHAPE = torch.ops.mvnorm.evaluate.default, torch.ops.aten.reshape.default
_TYPES = {name: dtype for dtype, name in FLOATS.items()}
_CONVERSIONS = {"to", "type_as", "float", "half", "bfloat16"}
_SCALE = r"p1|\(p1 \+ 1\)|\(1 \+ p1\)"
# The formulas that `Options` can say. As options, they need not gather a DTensor, and `torch.export` can record them.
_PLAIN = re.compile(
    rf"y1 = \(?((?P<before>{_SCALE}) \* )?(?P<norm>norm|rms)\(x1, (?P<eps>[-+.e\d]+)\)( as (?P<rounded>\w+))?"
    rf"(?(before)|( \* (?P<after>{_SCALE}))?)( \+ (?P<bias>p2))?\)? as (?P<type>f16|bf16|f32)"
)


class Rows(NamedTuple):
    """A norm over the last axis, as `over_last_axes` takes it."""

    sizes: tuple[int, ...]
    dtype: torch.dtype | None
    options: Options


def call_directly(module: fx.GraphModule) -> Callable[..., Any]:
    """Changes the graph, and gives the function that runs it."""
    graph = module.graph
    _drop_idle_conversions(graph)
    for node in graph.find_nodes(op="call_function", target=_EVALUATE):
        text, names, tensors, _, axes, *others, _ = node.args
        inputs, sets = dict(zip(names.split(), tensors, strict=True)), (axes and tuple(axes), *others)
        if not _use_options(node, text, inputs, sets):
            node.target, node.args = _evaluate, (text, sets, inputs)
    cheaper = {_RESHAPE: torch.reshape, torch.ops.aten.permute.default: torch.permute, laid_out: _laid_out}
    for node in graph.nodes:
        node.target = cheaper.get(node.target, node.target)
        node.meta = {}  # It would keep the traced call's tensors alive.
    module.meta = {}
    module.recompile()
    return module.forward


def use_batch_norms(module: fx.GraphModule) -> list[Note]:
    """Gives mvn each BatchNorm whole. In a larger formula, its running statistics would take ten more kernels."""
    notes = []
    for node in module.graph.find_nodes(op="call_function", target=functional.batch_norm):
        call = inspect.signature(batch_norm).bind(*node.args, **node.kwargs).arguments
        x, obstacle = example(call["input"]), None
        if not call.get("training"):
            obstacle = APPLIES_STATISTICS
        elif not takes(x, None, None, ()):
            obstacle = f"has a BatchNorm of {x.dtype} on {x.device}"
        else:
            node.target = batch_norm
        notes.append(Note(obstacle is None, place_of(node), obstacle or ""))
    return notes


def _drop_idle_conversions(graph: fx.Graph) -> None:
    """Those that give their tensor back, which the guards on its type and device make certain."""
    for node in list(graph.nodes):
        # Further arguments could ask for a copy or a layout.
        if node.op == "call_method" and node.target in _CONVERSIONS and len(node.args) <= 2 and not node.kwargs:
            before, after = example(node.args[0]), example(node)
            if (before.dtype, before.device) == (after.dtype, after.device):
                node.replace_all_uses_with(node.args[0])
                graph.erase_node(node)


def keeps_shards(module: fx.GraphModule) -> bool:
    """After `call_directly`. A formula or a reshape may gather a DTensor, where plain rows exchange their moments."""
    return not any(node.target in (_evaluate, _laid_out, torch.reshape, batch_norm) for node in module.graph.nodes)


def lone_rows(module: fx.GraphModule) -> fx.Node | None:
    """After `call_directly`: the call of a plain norm, if that is all the graph does. Its target has the `rows`."""
    first, *rest = (node for node in module.graph.nodes if node.op != "placeholder")
    is_alone = [node.target for node in rest] == [operator.getitem, "output"] and rest[1].args == ((rest[0],),)
    return first if is_alone and hasattr(first.target, "rows") else None


def _evaluate(text: str, sets: tuple[Any, ...], tensors: dict[str, Tensor]) -> Sequence[Tensor]:
    return replayed(_evaluate_anew, text, sets, tensors)


def _evaluate_anew(text: str, sets: tuple[Any, ...], tensors: dict[str, Tensor]) -> Sequence[Tensor]:
    if is_direct(*tensors.values()):
        return directly(text, sets, tensors, {}, {})
    saves = is_recording() and any(tensor.requires_grad for tensor in tensors.values())
    return _EVALUATE(text, " ".join(tensors), [*tensors.values()], [], *sets, saves)


def _laid_out(x: Tensor, order: Sequence[int]) -> Tensor:
    return x.permute(order).contiguous().permute([*map(order.index, range(len(order)))])


def _use_options(node: fx.Node, text: str, inputs: dict[str, fx.Node], sets: tuple[Any, ...]) -> bool:
    if not (parts := _PLAIN.fullmatch(text)):
        return False
    x, scale = example(inputs["x1"]), parts["before"] or parts["after"] or ""
    sizes, parameters = shape_of(x)[-1:], [inputs.get("p1"), inputs.get("p2")]
    is_over_rows = sets[0] == (x.dim() - 1,) and isinstance(sizes[0], int)
    rounds_as_options_do = parts["rounded"] is None or (bool(scale) and _TYPES.get(parts["rounded"]) == x.dtype)
    if not (is_over_rows and rounds_as_options_do and all(shape_of(example(it)) == sizes for it in parameters if it)):
        return False
    options = Options(
        (-1,),
        mean=parts["norm"] == "norm",
        eps=float(parts["eps"]),
        scale_offset=float("+" in scale),
        round_before_scale=parts["rounded"] is not None,
        layout="elementwise",
    )
    dtype = _TYPES[parts["type"]]
    rows = Rows(sizes, None if dtype == x.dtype else dtype, options)
    node.target, node.args = _over_rows(rows, partial(_evaluate, text, ((-1,), *sets[1:]))), (inputs["x1"], *parameters)
    return True


def _over_rows(rows: Rows, otherwise: Callable[..., Sequence[Tensor]]) -> Callable[..., Sequence[Tensor]]:
    sizes, dtype, options = rows

    def over_rows(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Sequence[Tensor]:
        if (y := replayed(over_last_axes, x, sizes, weight, bias, dtype, options)) is not None:
            return (y,)
        return otherwise({name: it for name, it in {"x1": x, "p1": weight, "p2": bias}.items() if it is not None})

    vars(over_rows)["rows"] = rows
    return over_rows
