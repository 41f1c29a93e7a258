"""What a formula's forward step keeps, and how its gradients follow: the same for eager and for traced calls."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from mvnorm.torch import _interpreter
from mvnorm.torch._dispatch import has_memory
from mvnorm.torch._modes import is_recording
from mvnorm.torch._signature import Signature

# The signature, the scalars, and the inputs that require a gradient.
Facts = tuple[Signature, dict[str, float], tuple[str, ...]]


def kept(
    signature: Signature,
    tensors: Sequence[Tensor],
    scalars: dict[str, float],
    outputs: Sequence[Tensor | None],
    saved: Tensor | None,
) -> tuple[tuple[Any, ...], Facts]:
    """The tensors start with `saved`."""
    values: dict[str, Any] = dict(zip(signature.shapes, tensors, strict=True))
    wanted = tuple([name for name, tensor in values.items() if tensor.requires_grad])
    values.update(zip(signature.outputs, outputs, strict=True))
    return (saved, *[values[name] for name in signature.derivation.kept(wanted)]), (signature, scalars, wanted)


def gradients(
    saved_tensors: Sequence[Any],
    facts: Facts,
    backward: Callable[..., dict[str, Tensor]],
    given: Sequence[Tensor | None],
) -> list[Tensor | None]:
    """One for each input that is a tensor, from one for each output. `backward` is like `_formula_steps.backward`."""
    (signature, scalars, wanted), (saved, *tensors) = facts, saved_tensors
    derivation = signature.derivation
    values = dict(zip(derivation.kept(wanted), tensors, strict=True))
    seeds = {name: seed for name, seed in zip(signature.outputs, given, strict=True) if seed is not None}
    if not seeds:
        return [None] * len(signature.shapes)
    if is_recording() or not all(map(has_memory, given)):
        backward, saved = _interpreter.backward, None

    step = derivation.step(tuple(seeds), wanted, saved is not None)
    if not all([name in values for name in step.reads]):
        # With fewer outputs' gradients, the step would rather read a tensor that was not kept.
        refused = derivation.step(tuple(signature.outputs), wanted, saved is not None).refusals
        first = next(iter(seeds.values()))
        seeds = {
            name: seeds[name] if name in seeds else first.new_zeros((), dtype=blank.dtype).expand(blank.shape)
            for name, blank in signature.outputs.items()
            if name in seeds or name not in refused
        }
        step = derivation.step(tuple(seeds), wanted, saved is not None)

    distinct = tuple([name for name in wanted if name not in step.twins])
    found = backward(signature, {name: values[name] for name in step.reads}, scalars, seeds, saved, distinct)
    return [found.get(step.twins.get(name, name)) for name in signature.shapes]
