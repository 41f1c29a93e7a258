"""What kind of call a node of a traced graph is, and the fake tensors that the tracer left on it."""

import operator
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx

from mvnorm.torch._match.recorder import tensors_in, written_by

# These change what autograd does, and call no operator that would show it.
_NEW_ROLES = frozenset({"detach_", "register_hook", "requires_grad_", "retain_grad"})
_AUTOGRAD_METHODS = _NEW_ROLES | {"backward"}
_WITHOUT_EFFECT = ("_log_api_usage_once", "_check", "_assert")
_MODULES = ("_operator", "math", "torch._ops.aten", "torch._C._nn", "torch.nn.functional")


def example(node: fx.Node) -> Any:
    """Dynamo and `make_fx` keep it under different keys."""
    return node.meta.get("example_value", node.meta.get("val"))


def name_of(node: fx.Node) -> str:
    """That of the method or the function that it calls, if any."""
    return node.target if node.op == "call_method" else getattr(node.target, "__name__", "")


def arguments(node: fx.Node) -> tuple[Any, Any]:
    return fx.map_arg(node.args, example), fx.map_arg(node.kwargs, example)


def call(node: fx.Node) -> Any:
    """Runs it on its arguments' examples."""
    args, kwargs = arguments(node)
    if node.op == "call_method":
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    return node.target(*args, **kwargs)


def storages(value: object) -> set[object]:
    """The memory behind the tensors of a value, or inside them if they wrap others."""
    found: set[object] = set()
    for tensor in tensors_in(value):
        if hasattr(tensor, "__tensor_flatten__"):
            found |= storages([getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]])
        elif tensor.layout == torch.strided:
            found.add(torch.func.debug_unwrap(tensor).untyped_storage())
    return found


def is_plain(tensor: Tensor) -> bool:
    wraps = hasattr(tensor, "__tensor_flatten__") or torch.func.debug_unwrap(tensor) is not tensor
    return not wraps and tensor.layout == torch.strided and not tensor.is_nested


def is_item(node: fx.Node) -> bool:
    """Whether it picks one of the results of a call that has several."""
    is_getitem = node.target is operator.getitem and isinstance(node.args[0], fx.Node)
    return is_getitem and isinstance(node.args[1], int) and isinstance(example(node.args[0]), (list, tuple))


def is_pytorchs_own(node: fx.Node) -> bool:
    """Whether ATen's operators tell all that it does. Another function could hide a gradient of its own."""
    if node.op == "call_method":
        return node.target not in _AUTOGRAD_METHODS and isinstance(example(node.args[0]), Tensor)
    module = getattr(node.target, "__module__", None)
    return node.op == "call_function" and (module in _MODULES or node.target in _functions() or node.target is getattr)


def can_be_recorded(node: fx.Node) -> bool:
    has_tensors = node.target is operator.setitem or any(True for _ in tensors_in(example(node)))
    values = [example(each) for each in (node, *node.all_input_nodes)]
    return (
        has_tensors
        and is_pytorchs_own(node)
        and not node.meta.get("unbacked_bindings")  # Running it again would make new symbols.
        and all(value is not None for value in values[1:])
        and all(map(is_plain, tensors_in(values)))
    )


def may_write(node: fx.Node) -> list[Tensor]:
    """For a call that was not recorded."""
    if hasattr(node.target, "_schema") and node.op == "call_function" and hasattr(node.target, "overloadpacket"):
        return written_by(node.target, *arguments(node))
    only_measures = is_pytorchs_own(node) and isinstance(example(node), (*torch.types.py_sym_types, int, torch.Size))
    return [] if only_measures or node.op == "output" else list(tensors_in(arguments(node)))


def alteration_test(graph: fx.Graph) -> Callable[[fx.Node], bool]:
    """Tells whether a call has a tensor that gets another shape, or another role in autograd, after it was made.

    An example shows only how its tensor ended up. A hook must also see the gradient of the uses that came before it.
    """
    altered = storages([arguments(node)[0][:1] for node in graph.nodes if _alters(name_of(node).partition(".")[0])])
    return lambda node: not altered.isdisjoint(storages([*map(example, (node, *node.all_input_nodes))]))


@cache
def _alters(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None) if name.endswith("_") and not name.endswith("__") else None
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return name in _NEW_ROLES or any(torch.Tag.inplace_view in overload.tags for overload in overloads)


def changes_state(node: fx.Node) -> bool:
    """Whether later calls may run otherwise because of it: without gradients, say, or on another stream."""
    is_call = node.op in ("call_function", "call_method") and name_of(node) not in _WITHOUT_EFFECT
    return is_call and not is_pytorchs_own(node) and not any(True for _ in tensors_in(example(node)))


def switches_autograd(node: fx.Node) -> bool:
    return name_of(node) == "_set_grad_enabled"


def transforms_begun(node: fx.Node) -> int:
    """1 where one of `torch.func`'s transforms or forward-mode AD begins, and -1 where it ends."""
    name = name_of(node)
    begins = name.endswith("_increment_nesting") or name == "_enter_dual_level"
    return begins - (name.endswith("_decrement_nesting") or name == "_exit_dual_level")


@contextmanager
def following_autocast() -> Iterator[Any]:
    """Gives a function to call with each node in turn, which switches autocast as the graph does."""
    with ExitStack() as stack:
        for device in "cpu", "cuda":
            stack.callback(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
            stack.callback(torch.set_autocast_dtype, device, torch.get_autocast_dtype(device))
        # The cache would hide a weight's cast, and keep fake tensors.
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        before: dict[fx.Node, tuple[str, torch.dtype, bool]] = {}

        def switch(device: str, dtype: torch.dtype | None, is_enabled: bool = True, *_: object) -> None:
            if device in ("cpu", "cuda"):
                torch.set_autocast_dtype(device, dtype or torch.get_autocast_dtype(device))
                torch.set_autocast_enabled(device, is_enabled)

        def follow(node: fx.Node) -> None:
            if name_of(node) == "_enter_autocast":
                device = node.args[0]
                before[node] = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
                switch(*node.args)
            elif name_of(node) == "_exit_autocast" and node.args[0] in before:
                switch(*before[node.args[0]])

        yield follow


@cache
def _functions() -> frozenset[object]:
    listed = torch.overrides.get_overridable_functions().values()
    return frozenset(function for functions in listed for function in functions)
