"""The two steps of a formula on real tensors: each allocates its results, and has the runtime fill them."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from mvnorm._native import Error, Formula
from mvnorm._options import Options
from mvnorm.torch._signature import Signature
from mvnorm.torch._steps import LIBRARY, aligned_copies


def forward(
    signature: Signature, tensors: dict[str, Any], scalars: dict[str, float], given: dict[str, Tensor], saves: bool
) -> tuple[dict[str, Tensor], Tensor | None]:
    """The outputs that are not `given`, and `saved` if the call `saves` and there is anything to save."""
    first = next(iter(tensors.values()))
    fresh = {name: blank.beside(first) for name, blank in signature.outputs.items() if name not in given}
    if not saves or not signature.derivation.saved_values:
        launch(signature.formula, "normalize", signature.options, tensors | scalars, fresh, given)
        return fresh, None
    derivation, saved = signature.derivation, signature.saved.beside(first)
    read, written = derivation.respelled(tensors | scalars), derivation.respelled(fresh) | {"saved": saved}
    launch(derivation.formula, "normalize", signature.options, read, written, derivation.respelled(given))
    return fresh, saved


def backward(
    signature: Signature,
    tensors: dict[str, Any],
    scalars: dict[str, float],
    seeds: dict[str, Tensor],
    saved: Tensor | None,
    wanted: Sequence[str],
) -> dict[str, Tensor]:
    """The gradients of the `wanted` inputs from those of some outputs. `tensors` are those that the step reads."""
    derivation, first = signature.derivation, next(iter(seeds.values()))
    derivation.step(tuple(seeds), tuple(wanted), saved is not None).allowed()
    fresh = {name: signature.gradients[name].beside(first) for name in wanted}
    read = derivation.unread | derivation.respelled(tensors | scalars) | derivation.respelled(seeds, "d")
    if saved is not None:
        read["saved"] = saved
    launch(derivation.formula, "backward", signature.options, read, derivation.respelled(fresh, "d"), {})
    return fresh


def launch(
    formula: Formula,
    step: str,
    options: Options,
    read: dict[str, Any],
    fresh: dict[str, Tensor],
    given: dict[str, Tensor],
) -> None:
    try:
        LIBRARY.evaluate(formula, step, options, read, fresh, given)
    except Error:
        if not (copies := aligned_copies(read)):
            raise
        LIBRARY.evaluate(formula, step, options, read | copies, fresh, given)
