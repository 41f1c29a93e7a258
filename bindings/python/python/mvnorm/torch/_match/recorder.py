"""Runs a function on fake tensors, and gives terms for what it returns."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import TorchDispatchMode

from mvnorm.torch._match.rules import RESHAPES, RULES
from mvnorm.torch._match.terms import CASTS, COMPARISONS, VIEWS, Term, Unfit, shape_of


def tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (list, tuple, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def opaque(tensor: Tensor) -> Term:
    return Term("tensor", (), shape_of(tensor), tensor.dtype)


def written_by(operator: Any, args: Sequence[object], kwargs: Mapping[str, object]) -> list[Tensor]:
    """The tensors that an operator's schema says that it changes."""
    declared = operator._schema.arguments
    given = {**dict(zip((argument.name for argument in declared), args, strict=False)), **kwargs}
    return list(tensors_in([given.get(a.name) for a in declared if a.alias_info and a.alias_info.is_write]))


class Recorder(TorchDispatchMode):
    """An operator with no rule gives opaque terms. One that works in place is noted, and not run."""

    def __init__(self, arguments: Sequence[tuple[Tensor, Term]]) -> None:
        super().__init__()
        # By identity. Holding the tensors keeps their identities apart.
        self._known = {id(tensor): (tensor, term) for tensor, term in arguments}
        self.operators: list[Any] = []
        self.written: list[Tensor] = []
        self.obstacle: str | None = None

    def term(self, tensor: Tensor) -> Term:
        return self._known.setdefault(id(tensor), (tensor, opaque(tensor)))[1]

    def __torch_dispatch__(self, operator: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator.namespace == "prim":
            return operator(*args, **kwargs)
        if operator.has_kernel_for_dispatch_key("CompositeImplicitAutograd") and operator.namespace == "aten":
            with self:  # Autograd has taken these apart already, unless inference mode is on.
                return operator.decompose(*args, **kwargs)

        written = written_by(operator, args, kwargs)
        name = operator.overloadpacket.__name__
        works_in_place = name.endswith("_") and len(written) == 1 and written[0] is args[0]
        result = args[0] if works_in_place else operator(*args, **kwargs)
        outputs = list(tensors_in(result))
        if outputs or written:
            self.operators.append(operator)
            self.written += written
            terms = self._translate(name.removesuffix("_"), operator, args, kwargs, outputs)
            self._forget(written)
            self._known.update({id(tensor): (tensor, term) for tensor, term in zip(outputs, terms, strict=False)})
        return result

    def _translate(self, name: str, operator: Any, args: Any, kwargs: Any, outputs: list[Tensor]) -> list[Term]:
        tensors = [*outputs, *tensors_in((args, kwargs))]
        has_rule = operator.namespace == "aten" and (name in RULES or name in RESHAPES)
        is_usual = operator is not torch.ops.aten.view.dtype and "out" not in kwargs
        if has_rule and is_usual and all(it.device == tensors[0].device and 0 not in shape_of(it) for it in tensors):
            args, kwargs = map_aggregate((args, kwargs), lambda it: self.term(it) if isinstance(it, Tensor) else it)
            try:
                made = args[0] if name in RESHAPES else RULES[name](*args, **kwargs)
                return list(map(_fitted, [made] if isinstance(made, Term) else made, outputs))
            except Unfit as unfit:
                self.obstacle = self.obstacle or str(unfit)
        return list(map(opaque, outputs))

    def _forget(self, written: list[Tensor]) -> None:
        """Whatever shares memory with a tensor that changes is no longer what its term says."""
        storages = [tensor.untyped_storage() for tensor in written]
        for key, (tensor, _) in self._known.items() if storages else ():
            if any(tensor.untyped_storage() is storage for storage in storages):
                self._known[key] = tensor, opaque(tensor)


def _fitted(term: Term, tensor: Tensor) -> Term:
    """A new term with the tensor's shape and type."""
    if term.op == "tensor" and term.dtype != tensor.dtype:
        return opaque(tensor)
    moves_only = term.op in (*VIEWS, "part", "tensor")
    is_written = tensor.dtype in CASTS and (tensor.is_floating_point() or term.op == "cast")
    if not (moves_only or is_written or (term.op in COMPARISONS and tensor.dtype == torch.bool)):
        raise Unfit(f"computes in {str(tensor.dtype).removeprefix('torch.')}")
    return Term("reshape", (term,), shape_of(tensor), tensor.dtype)
