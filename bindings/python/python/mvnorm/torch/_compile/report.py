"""Tells users what the backend did."""

from __future__ import annotations

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import fx

_NO_MODULES = ("_modules", "_orig_mod", "__dict__")
_log = logging.getLogger("mvnorm")
_open: list[CompileReport] = []


class Note(NamedTuple):
    is_taken: bool
    place: str
    text: str


@dataclass(eq=False)
class CompileReport:
    """Collects what the backend does with the graphs that are compiled inside a `with`. Printing it gives a summary.

    A norm's place is the name of its module, or else its file and line.
    """

    taken: list[tuple[str, str]] = field(default_factory=list)
    """The place and the text of each formula."""
    declined: list[tuple[str, str]] = field(default_factory=list)
    """The place of each norm that was left to Inductor, and the reason."""

    def __enter__(self) -> CompileReport:
        _open.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        _open.remove(self)

    def __str__(self) -> str:
        lines = [f"took {len(self.taken)}, declined {len(self.declined)}"]
        for verb, notes in ("took", self.taken), ("declined", self.declined):
            for text in dict.fromkeys(text for _, text in notes):
                first, *others = (place for place, own in notes if own == text)
                lines.append(f"  {verb} {first}{f' and {len(others)} more' if others else ''}: {text}")
        return "\n".join(lines)


def publish(notes: Sequence[Note]) -> None:
    for is_taken, place, text in notes:
        _log.info("%s %s: %s", "took" if is_taken else "declined", place, text)
        for report in _open:
            (report.taken if is_taken else report.declined).append((place, text))


def place_of(node: fx.Node) -> str:
    if modules := node.meta.get("nn_module_stack"):
        # As in L['self'].blocks[0].norm, or L['self']._modules['blocks']._modules['0'].
        path, _ = [*modules.values()][-1]
        if names := [name for name in re.findall(r"\w+", path)[2:] if name not in _NO_MODULES]:
            return ".".join(names)
    frames = re.findall(r'File "(?:[^"]*[/\\])?([^"]*)", line (\d+)', node.meta.get("stack_trace") or "")
    return ":".join(frames[-1]) if frames else node.name
