"""What a formula's operators do with DTensors. `_sharding_rules` registers these."""

from collections.abc import Callable, Mapping, Sequence
from itertools import combinations
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from mvnorm import _formulas
from mvnorm._native import Error
from mvnorm.torch import _formula_ops, _signature
from mvnorm.torch._sharding import Along, Frame, Sharding
from mvnorm.torch._signature import Blank, Signature


class _FormulaSharding(Sharding):
    """Each rank has whole sets, since a formula's reductions may depend on each other."""

    def __init__(
        self,
        frame: Frame,
        leads: Sequence[tuple[Tensor | None, Along]],
        signature: Signature,
        traits: Callable[[Signature], object],
    ) -> None:
        """The `traits` of the call must be the same on every rank's shards."""
        # The largest tensors stay where they are.
        leads = sorted(leads, key=lambda lead: -len([axis for axis in lead[1] if axis is not None]))
        super().__init__(frame, leads, frame.reduced)
        # Where an axis has one element left, an input that is broadcast along it can pass for one with the whole shape.
        thin = {axis for axis in self.cuts if axis is not None and self.leaves_one(axis)}
        cases = [axes for count in range(len(thin)) for axes in combinations(thin, count + 1)]
        if any([traits(_thinned(frame, signature, axes)) != traits(signature) for axes in cases]):
            self.cuts = [None if cut in thin else cut for cut in self.cuts]

    def sets(self, signature: Signature) -> _signature.Sets:
        return signature.sets[0], self.options.groups, *signature.sets[2:]

    def filled(self, blank: Blank, local: Tensor, along: Along, *, is_sum: bool = False) -> Tensor:
        order = _formulas.memory_order(blank.shape, blank.strides)
        return self.joined(local, blank.shape, along, order, is_sum=is_sum)


def _thinned(frame: Frame, signature: Signature, axes: Sequence[int]) -> Signature:
    """The call with one element along each of the axes."""
    inputs = []
    for name, dtype, shape, strides in signature.forms:
        along = frame.broadcast(signature.shapes[name])
        shape = tuple([1 if axis in axes else size for axis, size in zip(along, shape, strict=True)])
        inputs.append((name, getattr(torch, dtype), shape, strides or ()))
    groups = 1 if frame.channel_axis in axes else signature.sets[1]
    return _signature.of_inputs(signature.text, (signature.sets[0], groups, *signature.sets[2:]), tuple(inputs), True)


def _along(frame: Frame, signature: Signature, tensors: Mapping[str, Tensor]) -> list[tuple[Tensor, Along]]:
    """Of inputs and outputs, or of their gradients."""
    return [
        (tensor, frame.output(tensor.dim()) if name in signature.outputs else frame.broadcast(tensor.shape))
        for name, tensor in tensors.items()
    ]


def evaluate(text: str, names: str, tensors: Sequence[Tensor], scalars: Sequence[float], *rest: Any) -> list[Tensor]:
    signature, arrays, _, saves = _formula_ops.of_forward(text, names, tensors, scalars, *rest)
    frame = Frame(signature.whole, signature.options)
    inputs = _along(frame, signature, arrays)

    def results(call: Signature) -> object:
        return [(blank.dtype, len(blank.shape)) for blank in call.outputs.values()], saves and call.saved.shape[-1]

    sharding = _FormulaSharding(frame, inputs, signature, results)
    shards = [sharding.local(*tensor) for tensor in inputs]
    found = torch.ops.mvnorm.evaluate(text, names, shards, scalars, *sharding.sets(signature), saves)
    outputs = [(blank, frame.output(len(blank.shape))) for blank in signature.outputs.values()]
    if saves:
        outputs.append((signature.saved, (*frame.output(len(signature.saved.shape) - 1), None)))
    return [sharding.filled(blank, local, along) for (blank, along), local in zip(outputs, found, strict=True)]


def evaluate_into(
    text: str, names: str, tensors: list[Tensor], scalars: list[float], outputs: list[Tensor], *sets: Any
) -> None:
    """An output may be sharded otherwise than its inputs are, so it is copied."""
    signature = _formula_ops.of_forward(text, names, tensors, scalars, *sets)[0]
    for (name, blank), output in zip(signature.outputs.items(), outputs, strict=True):
        if not isinstance(output, DTensor) or not any([isinstance(tensor, DTensor) for tensor in tensors]):
            raise Error(f"{name} and the inputs are not all DTensors; convert them with DTensor.from_local")
        if (output.dtype, output.shape) != (blank.dtype, blank.shape):
            raise Error(f"{name} is {output.dtype} {list(output.shape)}; pass {blank.dtype} {list(blank.shape)}")
    for output, result in zip(outputs, evaluate(text, names, tensors, scalars, *sets), strict=True):
        output.copy_(result)


def evaluate_backward(text: str, forms: str, sizes: list[int], names: str, *rest: Any) -> list[Tensor]:
    tensors, scalars, seeded, given, saved, wanted, *sets = rest
    signature = _formula_ops.of_backward(text, forms, sizes, tuple(sets))
    frame = Frame(signature.whole, signature.options)
    read = _along(frame, signature, _formula_ops._by_name(names, tensors, scalars)[0])
    seeds = _along(frame, signature, dict(zip(seeded.split(), given, strict=True)))
    statistics = (saved, () if saved is None else (*frame.output(saved.dim() - 1), None))

    def operands(call: Signature) -> object:
        step = call.derivation.step(tuple(seeded.split()), tuple(wanted.split()), saved is not None)
        return set(step.reads), [len(blank.shape) for blank in call.outputs.values()], call.saved.shape[-1]

    sharding = _FormulaSharding(frame, [*read, statistics, *seeds], signature, operands)
    local_read, local_seeds = ([sharding.local(*tensor) for tensor in some] for some in (read, seeds))

    # Every output runs along each axis that is cut, though along the channels it may have a value for each group.
    part: dict[int | None, int] = dict(zip(seeds[0][1], local_seeds[0].shape, strict=True))
    if frame.channel_axis is not None:
        part[frame.channel_axis] = frame.whole[frame.channel_axis] // sharding.parts(frame.channel_axis)
    inputs = {name: frame.broadcast(shape) for name, shape in signature.shapes.items()}
    local_sizes = [
        part[axis] if axis is not None and axis in sharding.cuts else size
        for name, shape in signature.shapes.items()
        for axis, size in zip(inputs[name], shape, strict=True)
    ]
    found = torch.ops.mvnorm.evaluate_backward(
        text, forms, local_sizes, names, local_read, scalars, seeded, local_seeds, sharding.local(*statistics), wanted,
        *sharding.sets(signature),
    )  # fmt: skip
    return [
        sharding.filled(signature.gradients[name], gradient, inputs[name], is_sum=True)
        for name, gradient in zip(wanted.split(), found, strict=True)
    ]
