"""What the runtime derives from a formula for its backward step: what is saved, what is read, and what is refused."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from torch import Tensor

from mvnorm import _formulas, _native
from mvnorm._formulas import Form
from mvnorm._options import Options

Names = tuple[str, ...]


class Step(NamedTuple):
    """The backward step from the gradients of some outputs to those of some inputs."""

    reads: Names
    """The inputs and outputs whose values it needs."""
    twins: dict[str, str]
    """Each input whose gradient is that of another, with the other."""
    refusals: dict[str, str]
    """Each output through which there is no gradient, with the reason. The rest of the step ignores those."""
    native: _native.Backward | None

    def allowed(self) -> _native.Backward:
        if self.refusals or self.native is None:
            raise _native.Error(next(iter(self.refusals.values())))
        return self.native


class Derivation:
    """Names and shapes are the caller's, and may differ from those that the runtime is told.

    The runtime has its own use for `saved` and for each `dNAME`, and takes an input that lacks an axis for one that
    is broadcast, even if the axis has one element.
    """

    def __init__(self, text: str, options: Options, forms: tuple[Form, ...]) -> None:
        self.options = options
        inputs, outputs = _formulas.names(text)
        self.spelling = {name: _spelled(name, inputs + outputs, text) for name in inputs + outputs}
        text = re.sub(r"\w+", lambda word: self.spelling.get(word[0], word[0]), text)
        self._inputs = {name: (_formulas.INPUT_TYPES[dtype], shape) for name, dtype, shape, _ in forms}
        self._ranks = {name: len(shape) for name, _, shape, _ in forms}
        self.formula = _formulas.parse(text)
        whole, described = self.formula.describe(options, self._declared())
        self._whole, self._padded = tuple(whole), set[str]()
        self._pad(text, described)

        types = {name: dtype for name, dtype, _ in described}
        self._output_types = {name: types[self.spelling[name]] for name in outputs}
        self._orders = {
            name: _formulas.memory_order(whole, strides and (0,) * (len(whole) - len(shape)) + strides)
            for name, _, shape, strides in forms
            if self._inputs[name][1] == self._whole
        }
        self.unread: dict[str, Any] = self.respelled(self._inputs)
        """What stands for each input that the backward step does not read."""
        try:
            self.saved_values, self._obstacle = self.formula.saved_values(options, self._declared()), ""
        except _native.Error as error:
            # The forward step works all the same.
            self.saved_values, self._obstacle = 0, str(error)
        self._steps: dict[tuple[Names, Names, bool], Step] = {}
        self._kept: dict[Names, Names] = {}

    def _declared(self) -> list[tuple[str, str, tuple[int, ...]]]:
        return [(self.spelling[name], dtype, shape) for name, (dtype, shape) in self._inputs.items()]

    def _pad(self, text: str, described: list[tuple[str, str, int | None]]) -> None:
        """Gives all the axes to each input that has all the elements, unless that changes an output."""
        whole, inputs, least_rank = self._whole, self._inputs, 0 if self.options.groups is None else 2
        short = {
            name: (dtype, whole)
            for name, (dtype, shape) in inputs.items()
            if least_rank <= len(shape) < len(whole) and (1,) * (len(whole) - len(shape)) + shape == whole
        }
        if not short:
            return
        # Outputs have the type of the text's first input with the whole shape.
        leads = [self.spelling[name] for name, (_, shape) in inputs.items() if shape == whole]
        formula = _formulas.parse("".join([f"let {name} = {name}; " for name in leads]) + text)
        self._inputs = inputs | short
        if formula.describe(self.options, self._declared())[1] == described:
            self.formula, self._padded = formula, set(short)
        else:
            self._inputs = inputs

    def respelled(self, values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
        """Inputs and outputs as the runtime knows them; with the prefix `d`, their gradients."""
        found = {prefix + self.spelling[name]: value for name, value in values.items()}
        for name in self._padded:
            if isinstance(tensor := values.get(name), Tensor):
                found[prefix + self.spelling[name]] = tensor[(None,) * (len(self._whole) - tensor.dim())]
        return found

    def gradient_order(self, name: str) -> Sequence[int]:
        """The axes of an input's gradient as they lie in memory. Only one that is no sum can follow its input."""
        missing = len(self._whole) - self._ranks[name]
        return [axis - missing for axis in self._orders.get(name, range(len(self._whole))) if axis >= missing]

    def kept(self, wanted: Names) -> Names:
        """What the forward step must keep. A second derivative cannot pass through `saved`, so it measures again."""
        if wanted not in self._kept:
            quick, measuring = (self.step(tuple(self._output_types), wanted, saved).reads for saved in (True, False))
            self._kept[wanted] = tuple(dict.fromkeys(quick + measuring))
        return self._kept[wanted]

    def step(self, seeded: Names, wanted: Names, has_saved: bool) -> Step:
        key = (seeded, wanted, has_saved)
        if key not in self._steps:
            self._steps[key] = self._derive(*key)
        return self._steps[key]

    def _derive(self, seeded: Names, wanted: Names, has_saved: bool) -> Step:
        if self._obstacle:
            return Step((), {}, dict.fromkeys(seeded, self._obstacle), None)
        # A quantized output is refused for what it is, and not for its gradient's type.
        types = {name: dtype if dtype in ("f16", "bf16") else "f32" for name, dtype in self._output_types.items()}
        gradients: list[Any] = [(self.spelling[name], types[name], None) for name in seeded]
        for name in wanted:
            strides = _formulas.dense_strides(self._whole, self._orders[name]) if name in self._orders else None
            gradients.append((self.spelling[name], self._inputs[name][0], strides))
        try:
            native = _native.Backward(self.formula, self.options, self._declared(), gradients, has_saved)
        except _native.Error as error:
            if len(seeded) == 1:
                return Step((), {}, {seeded[0]: str(error)}, None)
            refusals = {
                name: why for one in seeded for name, why in self.step((one,), wanted, has_saved).refusals.items()
            }
            if not refusals:
                raise
            rest = tuple([name for name in seeded if name not in refusals])
            return (self.step(rest, wanted, has_saved) if rest else Step((), {}, {}, None))._replace(refusals=refusals)
        own = {spelled: name for name, spelled in self.spelling.items()}
        reads = tuple([own[name] for name in native.reads() if name in own])
        # Autograd would let a gradient and a view of it share memory in `.grad`, so twins have one shape.
        equal = {own[twin[1:]]: own[first[1:]] for twin, first in native.twins()}
        firsts: dict[tuple[str, int], str] = {}
        twins = {name: firsts.setdefault((equal.get(name, name), self._ranks[name]), name) for name in wanted}
        return Step(reads, {twin: first for twin, first in twins.items() if twin != first}, {}, native)


derive = lru_cache(maxsize=256)(Derivation)


def _spelled(name: str, names: Names, text: str) -> str:
    """No function, type or keyword is among the names that change."""
    if name == "saved" or (name.startswith("d") and name[1:] in names):
        while name in text:
            name = f"_{name}"
    return name
