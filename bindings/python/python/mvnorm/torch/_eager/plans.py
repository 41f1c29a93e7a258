"""Finds the plan for a call of a module: one that it has used, one of its class's, or a new one."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, fx, nn
from torch._C import (
    _len_torch_dispatch_stack,
    _len_torch_function_stack,
    _pop_torch_function_stack,
    _push_on_torch_function_stack,
)
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from mvnorm.torch._dispatch import OPERAND_TYPES
from mvnorm.torch._eager.twins import twin_of_module, twin_of_value
from mvnorm.torch._steps import PLAIN_TYPES

# A module that needs more, as when its ε changes at each step, runs its own code for the rest.
MAX_PLANS = 32

_log = logging.getLogger("mvnorm")

Call = dict[str, Any]
"""`forward`, `module`, `args` and `kwargs`, by the names that the guards have for them."""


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


class Untraceable(Exception):
    """The message completes a sentence about a module."""


@dataclass
class _History:
    plans: list[Plan] = field(default_factory=list)
    untraceable: set[object] = field(default_factory=set)


# Apart from the modules, which stay as they were to whatever copies or saves them.
_histories: WeakKeyDictionary[nn.Module, _History] = WeakKeyDictionary()


def run(forward: Callable[..., Any], module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The only function mode may be that of a default device."""
    call = {"forward": forward, "module": module, "args": args, "kwargs": kwargs}
    history = _histories.get(module) or _histories.setdefault(module, _History())
    # A graph's calls get the default device when they run, so guards and traces do without it.
    default_device = _pop_torch_function_stack() if _len_torch_function_stack() else None
    try:
        for plan in history.plans:
            if plan.holds(call):
                runner = plan.run
                break
        else:
            runner = _choose(call, history)
    finally:
        if default_device:
            _push_on_torch_function_stack(default_device)
    return runner(forward, module, args, kwargs)


def own_code(forward: Callable[..., Any], module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return forward(module, *args, **kwargs)


def _choose(call: Call, history: _History) -> Callable[..., Any]:
    module, given = call["module"], tree_leaves((call["args"], call["kwargs"]))
    tensors = [it for it in (*given, *module.parameters(), *module.buffers()) if isinstance(it, (Tensor, fx.Proxy))]
    if not all(map(_is_operand, tensors)):
        return own_code
    is_sharded = any(type(tensor) not in PLAIN_TYPES for tensor in tensors)
    forms = [(it.dtype, it.dim()) if isinstance(it, Tensor) else type(it) for it in given]
    kind = torch.is_grad_enabled(), *call["kwargs"], *forms
    try:
        # A mode changes the tensors' dispatch keys, and must not see a trace.
        with _disable_current_modes() if _len_torch_dispatch_stack() else nullcontext():
            plan = _find(_twin(call) if is_sharded else call, history, may_trace=kind not in history.untraceable)
        return plan.run if plan and (plan.takes_shards or not is_sharded) else own_code
    except Untraceable as untraceable:
        reason = str(untraceable)

    def give_up(*parts: Any) -> Any:
        # If this raises, the fault was the caller's, and a right call may yet be traced.
        result = own_code(*parts)
        history.untraceable.add(kind)
        _log.info("%s runs its own code, since it %s", type(module).__name__, reason)
        return result

    return give_up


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
    if plan is None and may_trace and len(history.plans) < MAX_PLANS:
        plan = plan_for(call)
        history.plans = [plan, *history.plans]
        if plan.obstacle:
            _log.info("%s runs its own code, since it %s", type(call["module"]).__name__, plan.obstacle)
    return plan


def plan_for(call: Call) -> Plan:
    """Raises `Untraceable`."""
    from mvnorm.torch._eager.capture import capture

    shared = call["module"]._shared_plans
    plan = next((plan for plan in list(shared) if plan.holds(call)), None)
    if plan is None:
        shared.appendleft(plan := capture(call))
    return plan
