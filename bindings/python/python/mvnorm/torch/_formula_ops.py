"""The steps of a formula as custom operators, for compilers and tracers. Each holds the text.

An operator's `names` are those of its tensors and then of its scalars, with spaces between them.
"""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from mvnorm import _formulas
from mvnorm.torch import _formula_gradients, _formula_steps, _signature
from mvnorm.torch._signature import Signature

# Saved programs hold these arguments, so a new one goes last and has a default.
_VALUES = "str names, Tensor[] tensors, float[] scalars"
_SETS = "int[]? axes, int? groups, int channel_axis, float eps, bool batch_invariant"
_SET_FIELDS = 5


def _by_name(names: str, tensors: Sequence[Tensor], scalars: Sequence[float]) -> tuple[dict[str, Any], dict[str, Any]]:
    listed = names.split()
    first, rest = listed[: len(tensors)], listed[len(tensors) :]
    return dict(zip(first, tensors, strict=True)), dict(zip(rest, scalars, strict=True))


def of_forward(
    text: str, names: str, tensors: Sequence[Tensor], scalars: Sequence[float], *rest: Any
) -> tuple[Signature, dict[str, Tensor], dict[str, float], bool]:
    """`rest` is the sets and then `saves`, which PyTorch drops if it is the default."""
    arrays, numbers = _by_name(names, tensors, scalars)
    return _signature.of_tensors(text, rest[:_SET_FIELDS], arrays), arrays, numbers, any(rest[_SET_FIELDS:])


def _run(*arguments: Any) -> list[Tensor]:
    signature, tensors, scalars, saves = of_forward(*arguments)
    outputs, saved = _formula_steps.forward(signature, tensors, scalars, {}, saves)
    if saves and saved is None:
        saved = signature.saved.beside(arguments[2][0])
    return [*outputs.values()] if saved is None else [*outputs.values(), saved]


def _allocate(*arguments: Any) -> list[Tensor]:
    signature, _, _, saves = of_forward(*arguments)
    blanks = [*signature.outputs.values(), signature.saved] if saves else signature.outputs.values()
    return [blank.beside(arguments[2][0]) for blank in blanks]


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    signature, tensors, scalars, saves = of_forward(*inputs)
    ctx.output_count = count = len(signature.outputs)
    ctx.mark_non_differentiable(*output[count:])
    saved = output[-1] if saves and signature.derivation.saved_values else None
    kept, ctx.call = _formula_gradients.kept(signature, list(tensors.values()), scalars, output[:count], saved)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*kept)


def _differentiate(ctx: Any, seeds: Sequence[Tensor | None]) -> tuple[Any, ...]:
    gradients = _formula_gradients.gradients(ctx.saved_tensors, ctx.call, backward, seeds[: ctx.output_count])
    # PyTorch takes an empty list of numbers for one of tensors.
    return None, None, gradients, *[[] if needs == [] else None for needs in ctx.needs_input_grad[3:]]


_evaluate = torch.library.custom_op(
    "mvnorm::evaluate", _run, mutates_args=(), schema=f"(str formula, {_VALUES}, {_SETS}, bool saves=False) -> Tensor[]"
)
_evaluate.register_fake(_allocate)
_evaluate.register_autograd(_differentiate, setup_context=_save)


def _run_into(
    text: str, names: str, tensors: list[Tensor], scalars: list[float], outputs: list[Tensor], *sets: Any
) -> None:
    signature, arrays, numbers, _ = of_forward(text, names, tensors, scalars, *sets)
    _formula_steps.forward(signature, arrays, numbers, dict(zip(signature.outputs, outputs, strict=True)), False)


def _allocate_others(
    text: str, names: str, tensors: list[Tensor], scalars: list[float], given: str, *sets: Any
) -> list[Tensor]:
    outputs = of_forward(text, names, tensors, scalars, *sets)[0].outputs
    return [blank.beside(tensors[0]) for name, blank in outputs.items() if name not in given.split()]


torch.library.custom_op(
    "mvnorm::evaluate_into",
    _run_into,
    mutates_args=["outputs"],
    schema=f"(str formula, {_VALUES}, Tensor(a!)[] outputs, {_SETS}) -> ()",
).register_fake(lambda *_: None)

# A compiler takes no operator that both writes tensors and returns a list. This one dissolves into allocations.
torch.library.define("mvnorm::empty_outputs", f"(str formula, {_VALUES}, str given, {_SETS}) -> Tensor[]")
torch.library.impl("mvnorm::empty_outputs", "CompositeImplicitAutograd", _allocate_others)


def backward(
    signature: Signature,
    tensors: dict[str, Tensor],
    scalars: dict[str, float],
    seeds: dict[str, Tensor],
    saved: Tensor | None,
    wanted: Sequence[str],
) -> dict[str, Tensor]:
    """Like `_formula_steps.backward`. The operator lacks the inputs that it does not read, so all are described.

    Each has a word such as `x:bfloat16:0231` in `forms`, with its axes from the outermost, and its shape in `sizes`.
    """
    forms = [
        f"{name}:{dtype}:{''.join(map(str, _formulas.memory_order(shape, strides)))}"
        for name, dtype, shape, strides in signature.forms
    ]
    sizes = [size for shape in signature.shapes.values() for size in shape]
    values = (" ".join([*tensors, *scalars]), [*tensors.values()], [*scalars.values()])
    gradients = (" ".join(seeds), [*seeds.values()], saved, " ".join(wanted))
    found = torch.ops.mvnorm.evaluate_backward(
        signature.text, " ".join(forms), sizes, *values, *gradients, *signature.sets
    )
    return dict(zip(wanted, found, strict=True))


def of_backward(text: str, forms: str, sizes: Sequence[int], sets: _signature.Sets) -> Signature:
    inputs, remaining = [], iter(sizes)
    for name, dtype, order in (form.split(":") for form in forms.split()):
        shape = tuple(islice(remaining, len(order)))
        inputs.append((name, getattr(torch, dtype), shape, _formulas.dense_strides(shape, [*map(int, order)])))
    return _signature.of_inputs(text, sets, tuple(inputs), all([isinstance(size, int) for size in sizes]))


def _run_backward(text: str, forms: str, sizes: list[int], *rest: Any) -> list[Tensor]:
    *values, seeded, given, saved, names = rest[:-_SET_FIELDS]
    signature, wanted = of_backward(text, forms, sizes, rest[-_SET_FIELDS:]), tuple(names.split())
    seeds = dict(zip(seeded.split(), given, strict=True))
    # A compiler traces the gradient of every output, and passes zeros for those that the loss does not use.
    for name in signature.derivation.step(tuple(seeds), wanted, saved is not None).refusals:
        if (given[0].is_cuda and torch.cuda.is_current_stream_capturing()) or not seeds[name].float().any():
            del seeds[name]
    if not seeds:
        return [signature.gradients[name].beside(given[0]).zero_() for name in wanted]
    return list(_formula_steps.backward(signature, *_by_name(*values), seeds, saved, wanted).values())


def _allocate_backward(text: str, forms: str, sizes: list[int], *rest: Any) -> list[Tensor]:
    *_, seeds, _, wanted = rest[:-_SET_FIELDS]
    gradients = of_backward(text, forms, sizes, rest[-_SET_FIELDS:]).gradients
    return [gradients[name].beside(seeds[0]) for name in wanted.split()]


torch.library.custom_op(
    "mvnorm::evaluate_backward",
    _run_backward,
    mutates_args=(),
    schema=f"(str formula, str forms, SymInt[] sizes, {_VALUES}, str seeded, Tensor[] seeds, Tensor? saved, "
    f"str wanted, {_SETS}) -> Tensor[]",
).register_fake(_allocate_backward)
