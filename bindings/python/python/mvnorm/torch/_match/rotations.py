"""Recognizes rotary embeddings, which programs spell by cutting a tensor in two and joining the halves again."""

from collections.abc import Sequence

from mvnorm.torch._match.terms import Term, Unfit


def stack(tensors: Sequence[Term], dim: int = 0) -> Term:
    shape = tensors[0].shape
    dim %= len(shape) + 1
    return concatenate([tensor.reshape((*shape[:dim], 1, *shape[dim:])) for tensor in tensors], dim)


def concatenate(tensors: Sequence[Term], dim: int = 0) -> Term:
    """The second halves negated, and then the first halves."""
    first = _unwrapped(tensors[0])
    if len(tensors) == 2 and first.op == "neg":
        whole, distance = _halved(_unwrapped(tensors[1]), _unwrapped(first.args[0]))
        if _from(tensors[0], dim) == distance:
            return _rotate(whole, distance)
    raise Unfit("joins tensors")


def _unwrapped(term: Term) -> Term:
    """A reshape keeps the order of the elements, which is all that matters of a half."""
    while term.op == "reshape":
        term = term.args[0]
    return term


def _halved(low: Term, high: Term) -> tuple[Term, int]:
    """What these are the halves of, and how many elements lie between two that belong together."""
    if low.op == high.op == "part" and low.args == high.args and low.detail[0] == high.detail[0]:
        (whole,), axis = low.args, low.detail[0]
        size, inner = whole.shape[axis], _from(whole, axis + 1)
        picked = range(*low.detail[1:]), range(*high.detail[1:])
        if size % 2 == 0 and picked == (range(size // 2), range(size // 2, size)):
            return whole, inner * size // 2
        if size % 2 == 0 and picked == (range(0, size, 2), range(1, size, 2)):
            return whole, inner
    raise Unfit("joins tensors")


def _rotate(whole: Term, distance: int) -> Term:
    """Along as few of the last axes as hold whole pairs."""
    axis = next(axis for axis in reversed(range(len(whole.shape))) if _from(whole, axis) % (2 * distance) == 0)
    runs = whole.reshape((*whole.shape[:axis], _from(whole, axis)))
    return Term("rotate", (runs,), runs.shape, detail=distance)


def _from(term: Term, axis: int) -> int:
    """The elements that the axes from this one on span."""
    return term.count(range(len(term.shape))[axis:])
