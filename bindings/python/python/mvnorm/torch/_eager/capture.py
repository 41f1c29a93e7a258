"""Has Dynamo trace one call of a module, and the backend's pass put formulas in the graph. Nothing is compiled.

Dynamo's guards hold all that the trace assumed: attributes, globals, code, hooks, types, layouts and modes. Sizes stay
symbols. All that depends on Dynamo's private parts is here, and runs inside `capture`, so that a version which lacks
one leaves modules to their own code.
"""

import logging
import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from types import CodeType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, _dynamo, fx, nn

from mvnorm.torch._compile.formulas import use_formulas
from mvnorm.torch._compile.report import Note
from mvnorm.torch._eager.calls import call_directly, keeps_shards, lone_rows, use_batch_norms
from mvnorm.torch._eager.plans import Call, PlainNorm, Plan, Untraceable, own_code
from mvnorm.torch._match.calls import example
from mvnorm.torch._match.recorder import tensors_in

_SETTINGS = {
    "assume_static_by_default": False,
    "specialize_float": True,
    "record_runtime_overhead": False,
    # A module that counts its calls would be traced at each.
    "side_effect_replay_policy": "error",
    # `torch.export`, inside which a module may be traced, changes these.
    "specialize_int": False,
    "install_free_tensors": False,
    "replay_side_effects": True,
    # These three save time by assuming that a module does not change.
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "use_recursive_dict_tags_for_guards": False,
}
# Dynamo answers these for a compiled program, or once and with no guard.
_UNGUARDED = {"is_compiling", "is_dynamo_compiling", "is_exporting", "is_initialized", "get_rank", "get_world_size"}
# Code that names one of these could tell a DTensor from its plain twin.
_ASKS_FOR_TYPES = {"isinstance", "type", "hasattr", "getattr", "__class__"}
# Code that names one of these could compute something else for another tensor of the same type and rank.
_ASKS_FOR_SIZES = {"shape", "size", "numel", "nelement", "len", "stride", "is_contiguous", "requires_grad"}


def _call(forward: Callable[..., Any], module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Dynamo puts names of its own in this function's module."""
    return forward(module, *args, **kwargs)


class _NoCompiler:
    """What the pass asks of its compiler."""

    draws_as_eager, rounds_as_eager, obstacle = True, False, None

    @staticmethod
    def symbolic_operators() -> Any:
        return import_module("torch._dispatch.python").enable_python_dispatcher()

    @staticmethod
    def fake_mode(module: fx.GraphModule) -> object:
        tensors = tensors_in([example(node) for node in module.graph.nodes])
        return next((tensor.fake_mode for tensor in tensors if hasattr(tensor, "fake_mode")), None)


def capture(call: Call) -> Plan:
    """None of the call's effects take place. Raises `Untraceable`."""
    try:
        with _tracing():
            plan = _capture(**call)
    except Untraceable:
        raise
    except Exception as error:  # The module's own code will tell whether the call is at fault.
        raise Untraceable(f"cannot be traced: {str(error).strip().partition(chr(10))[0]}") from None
    if not plan.holds(call):
        raise Untraceable("depends on something that a trace cannot hold")
    return plan


def _capture(forward: Callable[..., Any], module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Plan:
    widths = {size for tensor in (*module.parameters(), *module.buffers()) for size in (*tensor.shape, tensor.numel())}
    args = tuple(_example(value, widths) for value in args)
    kwargs = {name: _example(value, widths) for name, value in kwargs.items()}
    captured = _dynamo.convert_frame.fullgraph_capture(_call, (forward, module, args, kwargs))
    frame = captured.graph_capture_output
    names = {name for code in frame.traced_code if not _is_pytorchs(code) for name in code.co_names}
    if asked := names & _UNGUARDED:
        raise Untraceable(f"asks {min(asked)}, whose answer a trace cannot hold")

    graph = captured.backend_input and captured.backend_input.graph_module
    notes = _rewrite(graph) if graph else []
    guards = frame.build_guards(_call.__code__)
    holds = guards.guard_manager.root.check
    assumed = [*frame.traced_code, *(it for ref in guards._weakrefs.values() if _is_code_or_class(it := ref()))]
    if not any(note.is_taken for note in notes):
        return Plan(holds, own_code, notes[0].text if notes else "computes no norm that mvn recognizes", False, assumed)
    run = captured.forward_callable(compiled_fn=call_directly(graph), extra_globals=globals())
    _read_sizes_directly(run)
    is_plain = keeps_shards(graph) and names.isdisjoint(_ASKS_FOR_TYPES)
    whole = None
    if is_plain and names.isdisjoint(_ASKS_FOR_SIZES) and (node := lone_rows(graph)):
        # With a graph that returns its inputs, this tells where they come from, and what becomes of the result.
        probe = captured.forward_callable(compiled_fn=lambda *inputs: [_Inputs(inputs)], extra_globals=globals())
        whole = _as_a_whole(node, probe(forward, module, args, kwargs), module, args)
    return Plan(holds, run, None, is_plain, assumed, whole)


def _rewrite(graph: fx.GraphModule) -> list[Note]:
    _drop_telemetry(graph)
    return use_batch_norms(graph) or use_formulas(graph, _NoCompiler(), takes_all=True, is_exact=True)


class _Inputs(NamedTuple):
    values: tuple[object, ...]


def _as_a_whole(node: fx.Node, returned: object, module: nn.Module, args: tuple[Any, ...]) -> PlainNorm | None:
    """If the module gives the call its one argument and its own parameters, and returns the call's result."""
    if not isinstance(returned, _Inputs) or len(args) != 1:
        return None
    inputs = dict(zip([it for it in node.graph.nodes if it.op == "placeholder"], returned.values, strict=True))
    names = {id(None): None} | {id(parameter): name for name, parameter in module.named_parameters(recurse=False)}
    x, weight, bias = map(inputs.get, node.args)
    is_whole = x is args[0] and id(weight) in names and id(bias) in names
    return PlainNorm(names[id(weight)], names[id(bias)], *node.target.rows) if is_whole else None


def _read_sizes_directly(run: Any) -> None:
    """Dynamo's code reads each size through a function that hides it from Dynamo, at several times the cost."""
    for name, value in run.__globals__.items():
        if value is _dynamo.utils:
            run.__globals__[name] = SimpleNamespace(**vars(value) | {"call_size": Tensor.size})


def _is_code_or_class(value: object) -> bool:
    return isinstance(value, (CodeType, type))


def _is_pytorchs(code: CodeType) -> bool:
    return Path(code.co_filename).is_relative_to(Path(torch.__file__).parent)


def _example(value: Any, widths: set[int]) -> Any:
    """Detached, or Dynamo would tie the plan to the tensor that it views. A last axis that fits a weight is fixed."""
    if type(value) is not Tensor:
        return value
    tensor = value.detach().requires_grad_(value.requires_grad)
    if tensor.dim() and tensor.shape[-1] in widths:
        _dynamo.mark_static(tensor, tensor.dim() - 1)
    return tensor


def _drop_telemetry(module: fx.GraphModule) -> None:
    """Making an activation inside `forward` leaves this call, which the matcher would not let a formula cross."""
    for node in module.graph.find_nodes(op="call_function", target=torch._C._log_api_usage_once):
        module.graph.erase_node(node)


@contextmanager
def _tracing() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(_dynamo.convert_frame.compile_lock)
        stack.enter_context(_dynamo.config.patch(_SETTINGS))
        _leave_export(stack)
        stack.enter_context(fx.experimental._config.patch(use_duck_shape=False))
        stack.enter_context(_dynamo.utils.get_metrics_context())
        stack.enter_context(_dynamo.utils.dynamo_timed("fullgraph_capture"))
        stack.enter_context(_dynamo.utils._disable_saved_tensors_hooks_during_tracing())
        # A trace that fails can leave it switched.
        stack.enter_context(torch.set_grad_enabled(torch.is_grad_enabled()))
        # Dynamo draws an example for each of Python's random numbers.
        stack.callback(random.setstate, random.getstate())
        # Advice on compiling, and each shape that does not fit, would puzzle a user who compiles nothing.
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        logger = logging.getLogger("torch._subclasses.fake_tensor")
        stack.callback(setattr, logger, "disabled", logger.disabled)
        logger.disabled = True
        yield


def _leave_export(stack: ExitStack) -> None:
    """While `torch.export`'s flags are set, sizes do not become inputs of the graph. `stack` restores them."""
    for flag in "is_compiling", "is_exporting":
        if getattr(torch.compiler, name := f"_{flag}_flag", False):
            stack.callback(setattr, torch.compiler, name, True)
            setattr(torch.compiler, name, False)
        # PyTorch 2.16 has them for each thread.
        elif torch._C._is_key_in_tls(key := f"torch.compiler.{flag}"):
            stack.callback(torch._C._stash_obj_in_tls, key, True)
            torch._C._remove_obj_from_tls(key)
