"""Swaps the norms of an existing model for mvn's, and back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize

from mvnorm.torch import _hugging_face, _modules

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
_OURS = (*_STAND_INS.values(), _hugging_face.LlamaStyle, _hugging_face.GemmaStyle)
_REPLACED_METHODS = ("forward", "_apply_instance_norm")

Selector = Callable[[str, nn.Module], bool]

_subclasses: dict[tuple[type, type], type[nn.Module]] = {}


@dataclass(frozen=True)
class PatchReport:
    """What `patch` or `unpatch` did, by the names of `named_modules`. Printing it gives a summary."""

    swapped: dict[str, str] = field(default_factory=dict)
    """The class that each swapped module had."""
    left: dict[str, str] = field(default_factory=dict)
    """For each norm that was left as it was, its class and the reason."""

    def __str__(self) -> str:
        lines = [f"swapped {len(self.swapped)}, left {len(self.left)}"]
        for verb, notes in ("swapped", self.swapped), ("left", self.left):
            for note in dict.fromkeys(notes.values()):
                first, *others = (name or "the model" for name in notes if notes[name] == note)
                lines.append(f"  {verb} {first}{f' and {len(others)} more' if others else ''}: {note}")
        return "\n".join(lines)


def patch(
    model: nn.Module, *, select: Selector | None = None, exact_layouts: bool = False, batch_norm: bool = False
) -> PatchReport:
    """Makes mvn compute the norms of `model`, in place, and reports which it swapped and which it left.

    A swapped module is the same object with a subclass of its class, so its parameters, hooks, mode and every
    reference to it stay. A module is swapped only if its code is known; any other that looks like a norm is reported.

    `select(name, module)` is asked of each norm, and those that it refuses are left. With `exact_layouts`, GroupNorm
    and InstanceNorm lay out their results as PyTorch's do, and do not keep channels_last where those drop it.
    BatchNorm is swapped only with `batch_norm`.
    """
    report = PatchReport()
    for name, module in _selected("patch", model, _is_a_norm, select, report):
        kind, ours, obstacle = _class_name(module), _stand_in(module), _obstacle(module)
        if ours is None or obstacle:
            report.left[name] = f"{kind} {obstacle or 'has code that mvn does not recognize'}"
        elif issubclass(ours, _modules._BatchNorm) and not batch_norm:
            report.left[name] = f"{kind} is swapped only with batch_norm=True"
        else:
            module.__class__ = _swapped_class(ours, type(module))
            if exact_layouts and isinstance(module, _modules.KeepsChannelsLast):
                module._has_exact_layout = True
            report.swapped[name] = kind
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
            module.__class__ = originals[type(module)]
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


def _stand_in(module: nn.Module) -> type[nn.Module] | None:
    for theirs, ours in _STAND_INS.items():
        if isinstance(module, theirs):
            methods = [getattr(type(module), name) for name in _REPLACED_METHODS if hasattr(theirs, name)]
            return ours if all(_is_defined_beside(method, theirs) for method in methods) else None
    return _hugging_face.stand_in(module)


def _is_defined_beside(method: object, original: type) -> bool:
    """False for an override, and for what another library has put into PyTorch's own class."""
    return getattr(method, "__globals__", {}).get("__name__") == original.__module__


def _is_a_norm(module: nn.Module) -> bool:
    """A name decides only what is reported, never what is swapped."""
    names = [_class_name(module), *(base.__name__ for base in type(module).__mro__)]
    return any("Norm" in name for name in names) or _stand_in(module) is not None


def _obstacle(module: nn.Module) -> str | None:
    if isinstance(module, _OURS):
        return "is already mvn's"
    if isinstance(module, nn.modules.instancenorm._InstanceNorm) and module.track_running_stats:
        return "keeps running statistics"
    if any(name in vars(module) for name in _REPLACED_METHODS):
        return "has had its forward replaced on the instance"
    if parametrize.is_parametrized(module):
        return "is parametrized; patch before registering the parametrization"
    for name, parameter in module.named_parameters(recurse=False):
        if type(parameter) not in (nn.Parameter, Tensor):
            return f"has a {name} of type {type(parameter).__name__}"
    return None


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
    return object.__new__(_swapped_class(ours, theirs))
