"""What a formula's operators do with DTensors. `_sharding_rules` registers these."""

from collections.abc import Callable, Mapping, Sequence
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from mvnorm import _formulas
from mvnorm.torch import _formula_ops, _interpreter, _signature
from mvnorm.torch._sharding import Along, Frame, Sharding
from mvnorm.torch._signature import Blank, Signature, usual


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
        # If the axis has only one, it passes in the whole call, and not on the ranks that have none.
        thin = {axis for axis in self.cuts if axis is not None and self.leaves_one(axis)}
        cases = [axes for count in range(len(thin)) for axes in combinations(thin, count + 1)]
        if any([traits(_thinned(frame, signature, axes)) != traits(signature) for axes in cases]):
            self.cuts = [None if cut in thin else cut for cut in self.cuts]

    def sets(self, signature: Signature) -> _signature.Sets:
        return signature.sets[0], self.options.groups, *signature.sets[2:]

    def filled(self, blank: Blank, local: Tensor, along: Along, *, is_sum: bool = False) -> Tensor:
        order = _formulas.memory_order(blank.shape, blank.strides)
        return self.joined(local, blank.shape, along, order, is_sum=is_sum)


def _resized(frame: Frame, signature: Signature, sizes: Mapping[int | None, int]) -> dict[str, tuple[int, ...]]:
    """The inputs' shapes, with other `sizes` for some axes."""
    return {name: tuple(map(sizes.get, frame.broadcast(shape), shape)) for name, shape in signature.shapes.items()}


def _with_shapes(signature: Signature, shapes: Mapping[str, Sequence[int]], groups: int | None) -> Signature:
    inputs = [(name, getattr(torch, dtype), shapes[name], strides or ()) for name, dtype, _, strides in signature.forms]
    sets = (signature.sets[0], groups, *signature.sets[2:])
    is_concrete = all([isinstance(size, int) for shape in shapes.values() for size in shape])
    return _signature.of_inputs(signature.text, sets, tuple(inputs), is_concrete)


def _thinned(frame: Frame, signature: Signature, axes: Sequence[int]) -> Signature:
    """The call with one element along each of the axes, or with none if it had one."""
    sizes: dict[int | None, int] = {axis: 0 if frame.whole[axis] == 1 else 1 for axis in axes}
    shapes = {name: tuple(map(usual, shape)) for name, shape in _resized(frame, signature, sizes).items()}
    return _with_shapes(signature, shapes, 1 if frame.channel_axis in axes else signature.sets[1])


def _own_shapes(frame: Frame, sharding: Sharding, signature: Signature, seed: Tensor) -> dict[str, tuple[int, ...]]:
    """Of this rank's parts of the inputs, from its part of any output's gradient."""
    # Every output runs along each axis that is cut, though along the channels it may have a value for each group.
    sizes: dict[int | None, int] = dict(zip(frame.output(seed.dim()), seed.shape, strict=True))
    if frame.channel_axis is not None:
        sizes[frame.channel_axis] = frame.whole[frame.channel_axis] // sharding.parts(frame.channel_axis)
    return _resized(frame, signature, {cut: sizes[cut] for cut in sharding.cuts if cut is not None})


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
    local_sizes = [size for shape in _own_shapes(frame, sharding, signature, local_seeds[0]).values() for size in shape]

    # The operator refuses some seeds unless they are zero, and reads no more of them. All ranks must decide alike.
    refused = signature.derivation.step(tuple(seeded.split()), tuple(wanted.split()), saved is not None).refusals
    for index in map(seeded.split().index, refused):
        local_seeds[index] = local_seeds[index].float().any().float()
        for group in sharding.groups_along(frame.sets):
            local_seeds[index] = group.gather(local_seeds[index])

    found = torch.ops.mvnorm.evaluate_backward(
        text, forms, local_sizes, names, local_read, scalars, seeded, local_seeds, sharding.local(*statistics), wanted,
        *sharding.sets(signature),
    )  # fmt: skip
    return [
        sharding.filled(signature.gradients[name], gradient, frame.broadcast(signature.shapes[name]), is_sum=True)
        for name, gradient in zip(wanted.split(), found, strict=True)
    ]


def interpret(
    signature: Signature,
    tensors: dict[str, Tensor],
    scalars: dict[str, float],
    seeds: dict[str, Tensor],
    wanted: Sequence[str],
) -> dict[str, Tensor]:
    """`_interpreter.backward`, on this rank's whole sets."""
    frame = Frame(signature.whole, signature.options)
    read, given = _along(frame, signature, tensors), _along(frame, signature, seeds)
    sharding = Sharding(frame, [*read, *given], frame.reduced)
    own_tensors, own_seeds = (
        {name: _Local.apply(tensor, along, sharding) for name, (tensor, along) in zip(names, some, strict=True)}
        for names, some in ((tensors, read), (seeds, given))
    )
    shapes = _own_shapes(frame, sharding, signature, next(iter(own_seeds.values())))
    part = _with_shapes(signature, shapes, sharding.options.groups)
    found = _interpreter.of_part(signature, part, own_tensors, scalars, own_seeds, wanted)
    return {
        name: _Summed.apply(own, frame.broadcast(signature.shapes[name]), sharding, signature.shapes[name])
        for name, own in found.items()
    }


class _Local(torch.autograd.Function):
    """`Sharding.local`. This and `_Summed` are each other's gradients, so derivatives of every order pass through."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, along: Along, sharding: Sharding) -> Any:
        ctx.call = along, sharding, tensor.shape
        return sharding.local(tensor, along).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _Summed.apply(gradient, *ctx.call), None, None


class _Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, along: Along, sharding: Sharding, shape: Sequence[int]) -> Tensor:
        ctx.call = along, sharding
        return sharding.joined(local.detach(), shape, along, is_sum=True)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _Local.apply(gradient, *ctx.call), None, None, None
