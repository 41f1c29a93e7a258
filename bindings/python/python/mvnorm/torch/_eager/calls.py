"""Makes a graph with formulas cheap to run eagerly, by taking its calls round PyTorch's dispatcher."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from mvnorm._options import Options
from mvnorm.torch._compile.launch import laid_out, order_of
from mvnorm.torch._dispatch import is_direct
from mvnorm.torch._evaluate import directly
from mvnorm.torch._match.calls import example
from mvnorm.torch._match.terms import FLOATS, shape_of
from mvnorm.torch._plain import over_last_axes

_EVALUATE, _RESHAPE = torch.ops.mvnorm.evaluate.default, torch.ops.aten.reshape.default
_TYPES = {name: dtype for dtype, name in FLOATS.items()}
_SCALE = r"p1|\(p1 \+ 1\)|\(1 \+ p1\)"
# The formulas that `Options` can say, for which rows have a short cut.
_PLAIN = re.compile(
    rf"y1 = \(?((?P<before>{_SCALE}) \* )?(?P<norm>norm|rms)\(x1, (?P<eps>[-+.e\d]+)\)( as (?P<rounded>\w+))?"
    rf"(?(before)|( \* (?P<after>{_SCALE}))?)( \+ (?P<bias>p2))?\)? as (?P<type>f16|bf16|f32)"
)


def call_directly(module: fx.GraphModule) -> Callable[..., Any]:
    """Changes the graph, and gives the function that runs it."""
    graph = module.graph
    for node in graph.find_nodes(op="call_function", target=_EVALUATE):
        text, names, tensors, _, axes, *others, _ = node.args
        inputs, sets = dict(zip(names.split(), tensors, strict=True)), (axes and tuple(axes), *others)
        if not _use_short_cut(node, text, inputs, sets):
            node.target, node.args = _evaluate, (text, sets, inputs)
    cheaper = {_RESHAPE: torch.reshape, torch.ops.aten.permute.default: torch.permute, laid_out: _laid_out}
    for node in graph.nodes:
        node.target = cheaper.get(node.target, node.target)
        node.meta = {}  # It would keep the traced call's tensors alive.
    module.meta = {}
    module.recompile()
    return module.forward


def keeps_shards(module: fx.GraphModule) -> bool:
    """After `call_directly`. A formula or a reshape may gather a DTensor, where plain rows exchange their moments."""
    return not any(node.target in (_evaluate, _laid_out, torch.reshape) for node in module.graph.nodes)


def _evaluate(text: str, sets: tuple[Any, ...], tensors: dict[str, Tensor]) -> Sequence[Tensor]:
    if is_direct(*tensors.values()):
        return directly(text, sets, tensors, {}, {})
    saves = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors.values())
    return _EVALUATE(text, " ".join(tensors), [*tensors.values()], [], *sets, saves)


def _laid_out(x: Tensor, order: Sequence[int]) -> Tensor:
    return x.permute(order).contiguous().permute([*map(order.index, range(len(order)))])


def _use_short_cut(node: fx.Node, text: str, inputs: dict[str, fx.Node], sets: tuple[Any, ...]) -> bool:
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
    fixed = sizes, None if dtype == x.dtype else dtype, options, partial(_evaluate, text, ((-1,), *sets[1:]))
    node.target, node.args = _over_rows(*fixed), (inputs["x1"], *parameters)
    _skip_reshapes(node)
    return True


def _over_rows(
    sizes: tuple[int, ...], dtype: torch.dtype | None, options: Options, otherwise: Callable[..., Sequence[Tensor]]
) -> Callable[..., Sequence[Tensor]]:
    def over_rows(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Sequence[Tensor]:
        if (y := over_last_axes(x, sizes, weight, bias, dtype, options)) is not None:
            return (y,)
        return otherwise({name: it for name, it in {"x1": x, "p1": weight, "p2": bias}.items() if it is not None})

    return over_rows


def _skip_reshapes(node: fx.Node) -> None:
    """The matcher merges the axes before the last, and parts them again. Rows need neither."""
    merged, users = node.args[0], [user for item in node.users for user in item.users]
    if len(users) != 1 or merged.target is not _RESHAPE or users[0].target is not _RESHAPE:
        return
    source, (parted,) = merged.args[0], users
    x, y = example(source), example(parted)
    if shape_of(x) == shape_of(y) and shape_of(x)[-1:] == shape_of(example(merged))[-1:] and order_of(x) == order_of(y):
        node.update_arg(0, source)
        parted.replace_all_uses_with(parted.args[0])
        for unused in parted, merged:
            if not unused.users:
                node.graph.erase_node(unused)
