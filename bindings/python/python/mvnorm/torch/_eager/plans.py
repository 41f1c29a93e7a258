"""Finds the plan for a call of a module: one that it has used, one of its class's, or a new one."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, fx, nn
from torch._C import _len_torch_function_stack
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from mvnorm._options import Options
from mvnorm.torch import _fallbacks
from mvnorm.torch._dispatch import OPERAND_TYPES
from mvnorm.torch._eager.twins import twin_of_module, twin_of_value
from mvnorm.torch._modes import is_watched, without_function_modes
from mvnorm.torch._steps import PLAIN_TYPES

# A module that needs more, as when its ε changes at each step, runs its own code for the rest.
MAX_PLANS = 32

Call = dict[str, Any]
"""`forward`, `module`, `args` and `kwargs`, by the names that the guards have for them."""


class PlainNorm(NamedTuple):
    """The names of a module's weight and bias, and the other arguments of `over_last_axes`."""

    weight: str | None
    bias: str | None
    sizes: tuple[int, ...]
    dtype: torch.dtype | None
    options: Options


class Plan(NamedTuple):
    holds: Callable[[Call], bool]
    """Whether all that the trace assumed is true of a call."""
    run: Callable[..., Any]
    obstacle: str | None
    """Why it runs the module's own code, if it does."""
    takes_shards: bool
    """Whether it may run on DTensors if it holds for their plain twins."""
    assumed: list[object]
    """The guards know these by their addresses, which must not be reused."""
    whole: PlainNorm | None = None
    """If that is all that the module computes, at any size."""


class Untraceable(Exception):
    """The message completes a sentence about a module."""


@dataclass
class _History:
    plans: list[Plan] = field(default_factory=list)
    untraceable: set[object] = field(default_factory=set)


# Apart from the modules, which stay as they were to whatever copies or saves them.
_histories: WeakKeyDictionary[nn.Module, _History] = WeakKeyDictionary()


def run(forward: Callable[..., Any], module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    call = {"forward": forward, "module": module, "args": args, "kwargs": kwargs}
    history = _histories.get(module) or _histories.setdefault(module, _History())
    if not _len_torch_function_stack():
        runner = _runner(call, history)
    else:
        # A graph's calls meet the modes when they run, so guards and traces do without them.
        with without_function_modes():
            runner = _runner(call, history)
    return runner(forward, module, args, kwargs)


def forget(module: nn.Module) -> None:
    _histories.pop(module, None)


def _runner(call: Call, history: _History) -> Callable[..., Any]:
    for plan in history.plans:
        if plan.holds(call):
            return plan.run
    return _choose(call, history)


def own_code(forward: Callable[..., Any], module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return forward(module, *args, **kwargs)


def _choose(call: Call, history: _History) -> Callable[..., Any]:
    module, given = call["module"], tree_leaves((call["args"], call["kwargs"]))
    tensors = [it for it in (*given, *module.parameters(), *module.buffers()) if isinstance(it, (Tensor, fx.Proxy))]
    if unfit := [tensor for tensor in tensors if not _is_operand(tensor)]:
        # Fake tensors and proxies are a tracer's.
        if isinstance(unfit[0], Tensor) and not is_watched():
            _fallbacks.note(module, _fallbacks.uncovered(unfit[0]))
        return own_code
    is_sharded = any(type(tensor) not in PLAIN_TYPES for tensor in tensors)
    forms = [(it.dtype, it.dim()) if isinstance(it, Tensor) else type(it) for it in given]
    kind = torch.is_grad_enabled(), *call["kwargs"], *forms
    try:
        # A mode changes the tensors' dispatch keys, and must not see a trace.
        with _disable_current_modes() if is_watched() else nullcontext():
            plan = _find(_twin(call) if is_sharded else call, history, may_trace=kind not in history.untraceable)
    except Untraceable as untraceable:
        return partial(_give_up, history, kind, str(untraceable))
    if plan is None:
        return own_code
    if is_sharded and not plan.takes_shards:
        _fallbacks.note(module, plan.obstacle or "got a DTensor, and is more than a plain norm over the last axis")
        return own_code
    return plan.run


def _give_up(history: _History, kind: object, reason: str, forward: Any, module: nn.Module, *call: Any) -> Any:
    # If this raises, the fault was the caller's, and a right call may yet be traced.
    result = own_code(forward, module, *call)
    history.untraceable.add(kind)
    _fallbacks.note(module, reason)
    return result


def _is_operand(tensor: Tensor) -> bool:
    return type(tensor) in OPERAND_TYPES and tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested)


def _twin(call: Call) -> Call:
    def blank(like: Tensor) -> Tensor:
        return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)

    args, kwargs = tree_map(lambda value: twin_of_value(value, blank), (call["args"], call["kwargs"]))
    module = twin_of_module(call["module"], type(call["module"]), blank)
    return call | {"module": module, "args": args, "kwargs": kwargs}


def _find(call: Call, history: _History, may_trace: bool) -> Plan | None:
    plan = next((plan for plan in history.plans if plan.holds(call)), None)
    if plan is not None or not may_trace:
        return plan
    if len(history.plans) >= MAX_PLANS:
        _fallbacks.note(call["module"], f"has had more than {MAX_PLANS} kinds of call")
        return None
    plan = plan_for(call)
    history.plans = [plan, *history.plans]
    if plan.obstacle:
        _fallbacks.note(call["module"], plan.obstacle)
    return plan


def plan_for(call: Call) -> Plan:
    """Raises `Untraceable`."""
    from mvnorm.torch._eager.capture import capture

    shared = call["module"]._shared_plans
    plan = next((plan for plan in list(shared) if plan.holds(call)), None)
    if plan is None:
        shared.appendleft(plan := capture(call))
    return plan
