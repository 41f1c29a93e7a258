"""All that the backend needs of Inductor's and Dynamo's private parts. If one is missing, importing this fails."""

import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from hashlib import sha256
from itertools import chain
from typing import Any

import torch
from torch import _TorchCompileInductorWrapper, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._inductor import config, lowering
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.graph import GraphLowering
from torch._inductor.ir import (
    ExternKernel,
    FlexibleLayout,
    MutationOutput,
    NoneLayout,
    TensorBox,
    as_storage_and_layout,
)
from torch._inductor.lowering import empty_strided, fallback_handler, register_lowering
from torch._inductor.virtualized import V
from torch.utils._python_dispatch import _disable_current_modes

from mvnorm._formulas import dense_strides, memory_order
from mvnorm.torch import _formula_ops, _signature
from mvnorm.torch._compile import launch
from mvnorm.torch._match.calls import example, name_of
from mvnorm.torch._match.recorder import tensors_in
from mvnorm.torch._match.terms import size_of
from mvnorm.torch._signature import usual

_realize, _require_order = ExternKernel.realize_input, ExternKernel.require_stride_order
_require_contiguous, _require_strides = ExternKernel.require_contiguous, ExternKernel.require_exact_strides
# These are used only while a graph is lowered, which is too late to miss them.
_ = PythonWrapperCodegen.codegen_sizevar, GraphLowering.find_nodes_prefer_channels_last, config.fx_wrapper
_FORWARD, _BACKWARD = torch.ops.mvnorm.evaluate.default, torch.ops.mvnorm.evaluate_backward.default
_CHANNELS_LAST = (0, 2, 3, 1)


class Compiler:
    """Inductor, with a mode, options and a name as `torch.compile` would give it them."""

    symbolic_operators = staticmethod(enable_python_dispatcher)

    def __init__(self, mode: str | None, options: dict[str, Any], name: str | None = None) -> None:
        # Older versions have no names.
        self._inductor = _TorchCompileInductorWrapper(mode, options, None, *([name] if name else []))
        with config.patch(self._inductor.config):
            self.draws_as_eager, self.rounds_as_eager = config.fallback_random, config.emulate_precision_casts
            self.has_cuda_graphs = config.triton.cudagraphs
            self.obstacle = "would need Inductor's Python wrapper" if config.cpp_wrapper or config.fx_wrapper else None

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        return self._inductor(module, inputs)

    @staticmethod
    def fake_mode(module: fx.GraphModule) -> Any:
        """That of the graph's examples, which is not the one that Dynamo hands the backend."""
        tensors = tensors_in([example(node) for node in module.graph.nodes])
        return next((tensor.fake_mode for tensor in tensors if hasattr(tensor, "fake_mode")), None)

    @staticmethod
    def ends_the_program(module: fx.GraphModule) -> bool:
        """Whether the graph's results are the compiled function's."""
        return not getattr(getattr(module, "compile_subgraph_reason", None), "graph_break", True)


class _Launch(ExternKernel):
    """A call of one of `launch`'s classes, which fills buffers that Inductor has allocated."""

    def __init__(self, maker: str, read: Sequence[Any], written: Sequence[Any], sizes: Sequence[Any] | None) -> None:
        layout = partial(NoneLayout, device=written[0].get_device())
        buffers = self.unwrap_storage([_realize(tensor) for tensor in (*read, *written)])
        super().__init__(None, layout(), buffers, sizes or ())
        self._maker, self._reads, self._has_sizes = maker, len(read), sizes is not None
        self.name = V.graph.register_buffer(self)
        self.mutation_outputs = [MutationOutput(layout(), buffer, self) for buffer in buffers[len(read) :]]
        V.graph.register_operation(self)

    def should_allocate(self) -> bool:
        return False

    def codegen(self, wrapper: Any) -> None:
        # A model's layers get one name, and so share the recordings of their calls.
        name = f"mvnorm_{sha256(self._maker.encode()).hexdigest()[:16]}"
        tensors = [buffer.codegen_reference() for buffer in self.inputs]
        wrapper.header.writeline(f"import {launch.__name__} as mvnorm_launch")
        wrapper.header.writeline(f"{name} = mvnorm_launch.{self._maker}")
        groups = [tensors[: self._reads], tensors[self._reads :]]
        groups += [[*map(wrapper.codegen_sizevar, self.constant_args)]] if self._has_sizes else []
        wrapper.writeline(f"{name}({', '.join(_tuple(group) for group in groups)})")


def _tuple(items: Sequence[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items).rstrip()})"


def _lower(maker: str, read: Sequence[Any], whole: Sequence[Any], sizes: Sequence[Any] | None = None) -> list[Any]:
    """mvn is fastest where the tensors of the `whole` shape lie alike, so the unsettled follow the first settled.

    If none is settled, they lie as a convolution of the result needs, which saves a transposition.
    """

    def is_whole(shape: Sequence[Any]) -> bool:
        equal = map(V.graph.sizevars.statically_known_equals, shape, map(size_of, whole))
        return len(shape) == len(whole) and all(equal)

    read = [_realize(tensor) for tensor in read]
    streams = sorted((tensor for tensor in read if is_whole(tensor.get_size())), key=_is_unsettled)
    convolved = _convolved_orders(len(whole)) if all(map(_is_unsettled, streams)) else ()
    order = next(filter(None, chain(convolved, map(_settled_order, streams))), tuple(range(len(whole))))
    for index, tensor in enumerate(read):
        if is_whole(tensor.get_size()) and _is_unsettled(tensor):
            read[index] = _require_order(tensor, [order[::-1].index(axis) for axis in range(len(order))])
        as_storage_and_layout(read[index], freeze=True)

    node, written = V.graph.current_node, []
    users = {user.args[1]: user for user in node.users}
    for index, fake in enumerate(node.meta["val"]):
        if is_whole([*map(size_of, fake.shape)]):
            own = _observed_order(users[index]) if index in users else None
            fake = fake.new_empty_strided(fake.shape, dense_strides(fake.shape, own or order))
        shape, strides = [*map(size_of, fake.shape)], [*map(size_of, fake.stride())]
        written.append(empty_strided(shape, strides, dtype=fake.dtype, device=fake.device))
        if index in users:
            # Or else Inductor would copy a result that is saved or convolved, to the strides that it had expected.
            users[index].meta["val"] = fake
            V.graph.nodes_prefer_channels_last.discard(users[index])
    _Launch(maker, read, written, sizes)
    return written


def _convolved_orders(rank: int) -> Iterator[tuple[int, ...]]:
    """Those in which convolutions read the current call's results."""
    for user in (user for result in V.graph.current_node.users for user in result.users):
        if user.target is torch.ops.aten.convolution.default and user.meta["val"].dim() == rank:
            is_moved = rank == len(_CHANNELS_LAST) and user in V.graph.nodes_prefer_channels_last
            yield _CHANNELS_LAST if is_moved else launch.order_of(user.meta["val"])


def _is_observed(node: fx.Node) -> bool:
    """Whether the program can tell how it lies in memory, since it or a view of it is returned or read by strides."""
    if node in V.graph.user_visible_output_strides:
        return True
    views = (user for user in node.users if getattr(user.target, "is_view", False) or user.target is operator.getitem)
    reads_strides = any(name_of(user).startswith("as_strided") for user in node.users)
    return reads_strides or any(map(_is_observed, views))


def _observed_order(result: fx.Node) -> tuple[int, ...] | None:
    """Such a tensor needs the strides that were traced, and to write those at once saves a copy."""
    first, *others = result.users or [result]
    final = first if first.target is launch.laid_out and not others else result
    return launch.order_of(final.meta["val"]) if _is_observed(final) else None


def _is_unsettled(tensor: Any) -> bool:
    return isinstance(tensor.get_layout(), FlexibleLayout)


def _settled_order(tensor: Any) -> tuple[int, ...] | None:
    """From the outermost axis. A tensor that is broadcast has none."""
    layout, symbols = as_storage_and_layout(tensor, freeze=True)[1], V.graph.sizevars.shape_env
    shape, strides = ([usual(each, symbols) for each in sizes] for sizes in (layout.size, layout.stride))
    is_broadcast = any(size > 1 and not stride for size, stride in zip(shape, strides, strict=True))
    return None if is_broadcast else memory_order(shape, strides)


def _fakes() -> Any:
    return fx.map_arg(V.graph.current_node.args, lambda node: node.meta["val"])


def _is_direct(signature: _signature.Signature, scalars: Sequence[Any], has_gradient: bool) -> bool:
    """Whether the runtime takes the call as it stands, with no other names or shapes."""
    is_python = not (V.graph.cpp_wrapper or V.graph.fx_wrapper)
    are_numbers = all(isinstance(scalar, float) and abs(scalar) < float("inf") for scalar in scalars)
    return is_python and are_numbers and (not has_gradient or signature.derivation.formula is signature.formula)


def _forward(*arguments: Any) -> Any:
    text, names, tensors, scalars, *_ = arguments
    signature, _, _, saves = _formula_ops.of_forward(*_fakes())
    if not _is_direct(signature, scalars, saves) or (saves and not signature.derivation.saved_values):
        return fallback_handler(_FORWARD, add_to_fallback_set=False)(*arguments)
    return _lower(f"Forward{text, names, [*scalars], signature.sets, saves}", tensors, signature.whole)


def _backward(*arguments: Any) -> Any:
    text, forms, sizes, names, tensors, scalars, seeded, seeds, saved, wanted, *sets = arguments
    signature = _formula_ops.of_backward(text, forms, _fakes()[2], tuple(sets))
    step = signature.derivation.step(tuple(seeded.split()), tuple(wanted.split()), saved is not None)
    saved = None if saved is None else _require_contiguous(saved)
    if not _is_direct(signature, scalars, True) or step.refusals:
        return fallback_handler(_BACKWARD, add_to_fallback_set=False)(*arguments[:8], saved, wanted, *sets)
    read = [*tensors, *seeds] if saved is None else [*tensors, *seeds, saved]
    return _lower(
        f"Backward{text, forms, names, [*scalars], seeded, wanted, signature.sets}", read, signature.whole, sizes
    )


def _laid_out(x: Any, order: Sequence[int]) -> Any:
    """Inductor follows any strides. But it may write over this result, so the elements must have no other use."""
    node = V.graph.current_node.args[0]
    while len(node.users) == 1 and getattr(node.target, "is_view", False):
        node = node.args[0]
    # Only siblings slice a formula's result before this, and they share no elements.
    is_shared_out = all(user.target is torch.ops.aten.slice.Tensor for user in node.users)
    own = x if node.target is operator.getitem and (len(node.users) == 1 or is_shared_out) else lowering.clone(x)
    if not _is_observed(V.graph.current_node):
        return own
    own = _require_strides(own, [*map(size_of, V.graph.current_node.meta["val"].stride())])
    return own if isinstance(own, TensorBox) else TensorBox(own)


def _first_of(like: Any, count: int, shape: Sequence[int]) -> Any:
    with _disable_current_modes():
        return V.graph.add_tensor_constant(launch.mask_of_first(count, shape, like.get_device()))


_LOWERINGS = {_FORWARD: _forward, _BACKWARD: _backward, launch.laid_out: _laid_out, launch.first_of: _first_of}
for _operator, _lowering in _LOWERINGS.items():
    register_lowering(_operator, type_promotion_kind=None)(_lowering)
