"""Tells the logger, and the report of `patch`, when a swapped module leaves a call to the code that it had before."""

import logging
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from torch import Tensor, nn

_log = logging.getLogger("mvnorm")


@dataclass
class _Listing:
    notes: dict[str, str] = field(default_factory=dict)
    name: str = ""
    reasons: set[str] = field(default_factory=set)


# Apart from the modules, which stay as they were to whatever copies or saves them.
_listings: WeakKeyDictionary[nn.Module, _Listing] = WeakKeyDictionary()


def list_in(notes: dict[str, str], name: str, module: nn.Module) -> None:
    """From now on, `notes[name]` gets the module's latest reason."""
    _listings[module] = _Listing(notes, name)


def note(module: nn.Module, reason: str) -> None:
    """The reason completes a sentence about the module."""
    listing = _listings.get(module) or _listings.setdefault(module, _Listing())
    if reason not in listing.reasons:
        listing.reasons.add(reason)
        listing.notes[listing.name] = f"{type(module).__name__} {reason}"
        _log.info("%s runs its own code, since it %s", type(module).__name__, reason)


def uncovered(tensor: Tensor) -> str:
    dtype = str(tensor.dtype).removeprefix("torch.")
    return f"got a call that mvn does not cover, with a {type(tensor).__name__} of {dtype} on {tensor.device}"
