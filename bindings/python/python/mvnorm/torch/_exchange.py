"""The steps of the operation on a shard of its sets. Each exchanges a few values for each set, once."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mvnorm import _formulas
from mvnorm._options import Options
from mvnorm.torch import _formula_ops, _fused, _second_order, _signature
from mvnorm.torch._gradients import Gradients

# The mean is taken off in two parts, so that its size costs no accuracy.
_NORMALIZED = "let x = (s - pivot) * rstd + shift"
# Outputs whose gradients carry dsum and the sums of all the shards. The step would read a plain copy of s in its place.
_CARRIERS = "sum = s + offset; level = mean(x); square = mean_square(x)"


class Group(NamedTuple):
    """A process group, as operators name it."""

    name: str
    size: int

    def gather(self, local: Tensor) -> Tensor:
        """Every rank's tensor, stacked. Reducing that in order gives all ranks the same bits, in every run."""
        collectives = torch.ops._c10d_functional
        return collectives.wait_tensor(collectives.all_gather_into_tensor(local[None], self.size, self.name))


def own_moments(x: Tensor, residual: Tensor | None, options: Options) -> Tensor:
    sets = {name: getattr(options, name) for name in ("axes", "groups", "channel_axis", "mean", "batch_invariant")}
    return _fused.moments(x, residual=residual, **sets)


def merged(moments: Tensor, groups: Sequence[Group]) -> Tensor:
    """There is a group for each dimension of a mesh that cuts the sets."""
    for group in groups:
        moments = _fused.merge_moments(group.gather(moments))
    return moments


def backward(
    groups: Sequence[Group],
    dy: Tensor,
    dsum: Tensor | None,
    x: Tensor,
    _residual: Tensor | None,
    total: Tensor | None,
    scale: Tensor | None,
    bias: Tensor | None,
    moments: Tensor,
    dx_dtype: torch.dtype | None,
    wanted: Sequence[bool],
    options: Options,
) -> Gradients:
    """Like `_steps.backward`, from the `merged` moments. dscale and dbias are this shard's terms of theirs.

    With z the normalized value and g its gradient, dx = rstd · (g - Σg / n - z · Σgz / n). One pass over the shard
    gives its terms of both sums, as the gradients of a formula that takes the statistics for inputs. Another gives dx.
    """
    if options.groups is not None:
        # A compiler may have made it a symbol, which a formula's groups cannot be.
        options = options._replace(groups=int(options.groups))
    count, mean, squares = moments.unbind(-1)
    variance = squares / count
    if not options.variance:
        rstd, slope = torch.ones_like(mean), torch.zeros_like(mean)
    elif options.eps_outside:
        rstd = 1 / (variance.sqrt() + options.eps)
        slope = torch.where(variance == 0, 0, variance.rsqrt() / rstd)
    else:
        rstd, slope = (variance + options.eps).rsqrt(), torch.ones_like(mean)
    pivot = mean.float()
    shift = (pivot - mean) * rstd

    s = x if total is None else total
    dx_dtype = dx_dtype or x.dtype
    statistics = {"pivot": pivot, "rstd": rstd, "shift": shift}
    tensors = {name: _spread(value.float(), x.shape, options) for name, value in statistics.items()}
    tensors |= {name: tensor for name, tensor in [("scale", scale), ("bias", bias)] if tensor is not None}
    # A gradient has its input's type.
    formula = _Formula(options, x.dtype, {"s": s.to(torch.promote_types(s.dtype, dx_dtype)), **tensors})

    summed = {"rstd": wanted[0], "shift": wanted[0], "scale": wanted[1], "bias": wanted[2]}
    found = formula.gradients({"y": dy}, [name for name, is_wanted in summed.items() if is_wanted])
    if not wanted[0]:
        return None, found.get("scale"), found.get("bias")

    sums = torch.stack([_summed(found[name].double(), mean.shape, options) for name in ("shift", "rstd")])
    for group in groups:
        sums = group.gather(sums).sum(0)
    sum_g, sum_gz = sums[0], sums[1] * rstd + sums[0] * shift
    # The formula's averages divide by the shard's count.
    share = x.numel() // torch.sym_max(math.prod(mean.shape), 1) / count
    averages = {"level": (options.mean, -sum_g * share), "square": (options.variance, -sum_gz * slope * share / 2)}
    per_set = options.sets(x.shape, keep_axes=True)
    seeds = {"y": dy} if dsum is None else {"y": dy, "sum": dsum}
    seeds |= {name: seed.float().view(per_set) for name, (is_on, seed) in averages.items() if is_on}
    return formula.gradients(seeds, ["s"])["s"].to(dx_dtype), found.get("scale"), found.get("bias")


class _Formula:
    """What the options do to a shard whose statistics are given."""

    def __init__(self, options: Options, x_dtype: torch.dtype, tensors: dict[str, Tensor]) -> None:
        rest, numbers = _second_order.spelled(options._replace(mean=False, variance=False), x_dtype, None)
        text = f"{_NORMALIZED}; {rest}; {_CARRIERS}"
        sets = (options.axes, options.groups, options.channel_axis, options.eps, options.batch_invariant)
        self._tensors, self._signature = tensors, _signature.of_tensors(text, sets, tensors)
        self._scalars = {name: numbers[name] for name in _formulas.names(text)[0] if name not in tensors}

    def gradients(self, seeds: dict[str, Tensor], wanted: Sequence[str]) -> dict[str, Tensor]:
        reads = self._signature.derivation.step(tuple(seeds), tuple(wanted), False).reads
        tensors = {name: self._tensors[name] for name in reads}
        return _formula_ops.backward(self._signature, tensors, self._scalars, seeds, None, wanted)


def _spread(per_set: Tensor, shape: Sequence[int], options: Options) -> Tensor:
    """As an input that broadcasts against x. A group's value is repeated for each of its channels."""
    if options.groups is None:
        return per_set.view(options.sets(shape, keep_axes=True))
    channels = per_set.repeat_interleave(shape[options.channel_axis] // options.groups, 1)
    return channels[(..., *[None] * (len(shape) - 2))].movedim(1, options.channel_axis).contiguous()


def _summed(gradient: Tensor, sets: Sequence[int], options: Options) -> Tensor:
    """The gradient of what `_spread` was given, from that of its result."""
    if options.groups is None:
        return gradient.view(sets)
    return gradient.flatten(1).unflatten(1, (options.groups, -1)).sum(2)
