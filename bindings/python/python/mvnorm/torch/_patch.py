"""Swaps the norms of an existing model for mvn's, and back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils import parametrize

from mvnorm.torch import _dispatch, _fallbacks, _modules
from mvnorm.torch._eager import Traced, exporting, plans, trial

_STAND_INS: dict[type[nn.Module], type[nn.Module]] = {
    nn.LayerNorm: _modules.LayerNorm,
    nn.RMSNorm: _modules.RMSNorm,
    nn.GroupNorm: _modules.GroupNorm,
    nn.InstanceNorm1d: _modules.InstanceNorm1d,
    nn.InstanceNorm2d: _modules.InstanceNorm2d,
    nn.InstanceNorm3d: _modules.InstanceNorm3d,
    nn.BatchNorm1d: _modules.BatchNorm1d,
    nn.BatchNorm2d: _modules.BatchNorm2d,
    nn.BatchNorm3d: _modules.BatchNorm3d,
}
_OURS = (*_STAND_INS.values(), Traced)
_REPLACED_METHODS = ("forward", "_apply_instance_norm")
# Code that names none of these is not worth a trace, unless its class is named as a norm.
_NORMALIZING = {"layer_norm", "rms_norm", "group_norm", "instance_norm", "normalize", "rsqrt", "var", "var_mean", "std"}
_MAYBE_NORMALIZING = _NORMALIZING | {"sqrt", "norm", "vector_norm"}

Selector = Callable[[str, nn.Module], bool]

_subclasses: dict[tuple[type, type], type[nn.Module]] = {}


@dataclass(frozen=True)
class PatchReport:
    """What `patch` or `unpatch` did, by the names of `named_modules`. Printing it gives a summary."""

    swapped: dict[str, str] = field(default_factory=dict)
    """The class that each swapped module had."""
    left: dict[str, str] = field(default_factory=dict)
    """For each norm that was left as it was, its class and the reason."""
    fell_back: dict[str, str] = field(default_factory=dict)
    """The same for each swapped module that has left a call to its own code. Later calls add to it."""

    def __str__(self) -> str:
        aside = f" ({len(self.fell_back)} fell back)" if self.fell_back else ""
        lines = [f"swapped {len(self.swapped)}{aside}, left {len(self.left)}"]
        for verb, notes in ("swapped", self.swapped), ("fell back", self.fell_back), ("left", self.left):
            for note in dict.fromkeys(notes.values()):
                first, *others = (name or "the model" for name in notes if notes[name] == note)
                lines.append(f"  {verb} {first}{f' and {len(others)} more' if others else ''}: {note}")
        return "\n".join(lines)


def patch(
    model: nn.Module, *, select: Selector | None = None, exact_layouts: bool = False, batch_norm: bool = False
) -> PatchReport:
    """Makes mvn compute the norms of `model`, in place, and reports which it swapped and which it left.

    A swapped module is the same object with a subclass of its class, so its parameters, hooks, mode and every
    reference to it stay. A `forward` that is not PyTorch's own is traced, and swapped if it computes a norm that
    a formula can hold. Any other module that looks like a norm is reported.

    `select(name, module)` is asked of each norm, and those that it refuses are left. With `exact_layouts`, GroupNorm
    and InstanceNorm lay out their results as PyTorch's do, and do not keep channels_last where those drop it.
    BatchNorm is swapped only with `batch_norm`.

    A swapped module still runs its own code for a call that mvn does not cover. The report then gains a note.
    """
    report, trials = PatchReport(), _Trials()

    def is_a_norm(module: nn.Module) -> bool:
        if isinstance(module, (*_OURS, *_STAND_INS)):
            return True
        if _has_layers(module):
            # A wrapper leaves the work to the norms inside it, which are reported.
            return _is_named_as_a_norm(module) and _mentions(module, _NORMALIZING)
        if _is_named_as_a_norm(module):
            return True
        return _mentions(module, _MAYBE_NORMALIZING) and not (_obstacle(module) or trials.obstacle(module))

    for name, module in _selected("patch", model, is_a_norm, select, report):
        kind, ours = _class_name(module), _stand_in(module)
        obstacle = _obstacle(module) or (None if batch_norm else _obstacle_by_default(module))
        if obstacle := obstacle or (trials.obstacle(module) if ours is Traced else None):
            report.left[name] = f"{kind} {obstacle}"
        else:
            doubt = trials.in_its_own_type(module) if ours is Traced else None
            _set_class(module, _swapped_class(ours, type(module)))
            if exact_layouts and isinstance(module, _modules.KeepsChannelsLast):
                module._has_exact_layout = True
            report.swapped[name] = kind
            plans.forget(module)
            exporting.register(module)
            _fallbacks.list_in(report.fell_back, name, module)
            if doubt:
                _fallbacks.note(module, doubt)
    return report


def unpatch(model: nn.Module, *, select: Selector | None = None) -> PatchReport:
    """Gives each patched module of `model` its class back, in place. `select` is as for `patch`.

    A module that was made as one of mvn's becomes its namesake in `torch.nn`.
    """
    originals = {ours: theirs for theirs, ours in _STAND_INS.items()}
    originals |= {swapped: theirs for (_, theirs), swapped in _subclasses.items()}
    report = PatchReport()
    for name, module in _selected("unpatch", model, lambda module: isinstance(module, _OURS), select, report):
        kind = _class_name(module)
        if type(module) in originals:
            _set_class(module, originals[type(module)])
            vars(module).pop("_has_exact_layout", None)
            report.swapped[name] = kind
        else:
            report.left[name] = f"{kind} is a subclass of mvn's that patch did not make"
    return report


def _selected(
    caller: str, model: nn.Module, matters: Callable[[nn.Module], bool], select: Selector | None, report: PatchReport
) -> list[tuple[str, nn.Module]]:
    """Reports the others that matter as left. All are asked about first, so a `select` that raises changes nothing."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"{caller} takes a torch.nn.Module, not {type(model).__name__}")
    if select is not None and (isinstance(select, type) or not callable(select)):
        raise TypeError(f"select is {select!r}; pass a function of a name and a module")
    selected = []
    for name, module in model.named_modules():
        if not matters(module):
            continue
        if select is None or select(name, module):
            selected.append((name, module))
        else:
            report.left[name] = f"{_class_name(module)} was not selected"
    return selected


def _class_name(module: nn.Module) -> str:
    """A TorchScript module remembers the class that it was made from."""
    return getattr(module, "original_name", type(module).__name__)


def _stand_in(module: nn.Module) -> type[nn.Module]:
    for theirs, ours in _STAND_INS.items():
        if isinstance(module, theirs):
            methods = [getattr(type(module), name) for name in _REPLACED_METHODS if hasattr(theirs, name)]
            return ours if all(_is_defined_beside(method, theirs) for method in methods) else Traced
    return Traced


def _is_defined_beside(method: object, original: type) -> bool:
    """False for an override, and for what another library has put into PyTorch's own class."""
    return getattr(method, "__globals__", {}).get("__name__") == original.__module__


def _is_named_as_a_norm(module: nn.Module) -> bool:
    """A name decides only what is tried and reported, never what is swapped."""
    names = [_class_name(module), *(base.__name__ for base in type(module).__mro__)]
    return any("Norm" in name or "_norm" in name for name in names)


def _mentions(module: nn.Module, names: set[str]) -> bool:
    """Whether its `forward` has one of the names, or a method that this leads to."""
    seen, waiting = set[str](), {"forward"}
    while waiting:
        seen.add(name := waiting.pop())
        methods = [vars(base).get(name) for base in type(module).__mro__ if base is not nn.Module]
        waiting |= {used for it in methods if isinstance(it, FunctionType) for used in it.__code__.co_names} - seen
    return not names.isdisjoint(seen)


def _has_layers(module: nn.Module) -> bool:
    """An activation or a dropout inside a norm is no layer."""
    _, *inner = module.modules()
    return any(_is_named_as_a_norm(it) or next(it.parameters(recurse=False), None) is not None for it in inner)


class _Trials:
    """Tries each kind of module once, since a trace that fails leaves nothing by which to know the next."""

    def __init__(self) -> None:
        self._found: dict[object, str | None] = {}

    def obstacle(self, module: nn.Module) -> str | None:
        """A module that works in f32 alone has none, since a model may be cast after it is patched."""
        if _has_layers(module):
            return "has layers of its own beside its norm"
        return self.in_its_own_type(module) and self._in_type(module, torch.float32)

    def in_its_own_type(self, module: nn.Module) -> str | None:
        dtype = next((it.dtype for it in module.parameters() if it.is_floating_point()), torch.float32)
        obstacle = self._in_type(module, dtype)
        return obstacle and f"in {str(dtype).removeprefix('torch.')} {obstacle}"

    def _in_type(self, module: nn.Module, dtype: torch.dtype) -> str | None:
        settings = [item for item in vars(module).items() if isinstance(item[1], (int, float, str, type(None)))]
        shapes = [tensor.shape for tensor in module.parameters()]
        kind = *map(type, module.modules()), *settings, *shapes, dtype
        if kind not in self._found:
            self._found[kind] = trial.obstacle(module, _swapped_class(Traced, type(module)), dtype)
        return self._found[kind]


def _obstacle(module: nn.Module) -> str | None:
    if isinstance(module, _OURS):
        return "is already mvn's"
    if isinstance(module, nn.modules.instancenorm._InstanceNorm) and module.track_running_stats:
        return "keeps running statistics"
    if isinstance(module, nn.SyncBatchNorm):
        return "shares its statistics between ranks, which mvn's BatchNorm does not"
    if any(name in vars(module) and not _leads_to_its_class(module, name) for name in _REPLACED_METHODS):
        return "has had its forward replaced on the instance"
    if parametrize.is_parametrized(module):
        return "is parametrized; patch before registering the parametrization"
    for name, parameter in module.named_parameters(recurse=False):
        if type(parameter) not in _dispatch.OPERAND_TYPES:
            return f"has a {name} of type {type(parameter).__name__}"
    return None


def _obstacle_by_default(module: nn.Module) -> str | None:
    if not isinstance(module, _BatchNorm):
        return None
    return "keeps running statistics" if module.track_running_stats else "is swapped only with batch_norm=True"


def _leads_to_its_class(module: nn.Module, name: str) -> bool:
    """accelerate's hook calls the method that it keeps as `_old_forward`, and leaves that on the instance."""
    bound = _bound_methods(module)
    return bound.get(name) == name or (bound.get(f"_old_{name}") == name and "_hf_hook" in vars(module))


def _bound_methods(module: nn.Module) -> dict[str, str]:
    """The attributes that hold one of its class's replaced methods, bound to it, with that method's name."""
    return {
        attribute: name
        for attribute, value in vars(module).items()
        for name in _REPLACED_METHODS
        if isinstance(value, MethodType)
        and value.__self__ is module
        and value.__func__ is getattr(type(module), name, None)
    }


def _set_class(module: nn.Module, kind: type[nn.Module]) -> None:
    bound = _bound_methods(module)
    module.__class__ = kind
    vars(module).update({attribute: MethodType(getattr(kind, name), module) for attribute, name in bound.items()})


def _swapped_class(ours: type[nn.Module], theirs: type[nn.Module]) -> type[nn.Module]:
    """A subclass of both, since libraries find norms by `isinstance` and by name to initialize or to wrap them."""
    if issubclass(ours, theirs):
        return ours

    def reduce(module: nn.Module, _protocol: int) -> tuple[Any, ...]:
        # Pickle cannot import a class that is made at run time.
        return _blank, (ours, theirs), module.__getstate__()

    bases = (ours, theirs)
    if bases not in _subclasses:
        _subclasses[bases] = type(theirs.__name__, bases, {"__module__": __name__, "__reduce_ex__": reduce})
    return _subclasses[bases]


def _blank(ours: type[nn.Module], theirs: type[nn.Module]) -> nn.Module:
    """Saved models name this function."""
    module = object.__new__(_swapped_class(ours, theirs))
    exporting.register(module)
    return module
