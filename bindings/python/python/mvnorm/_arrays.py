"""The operation, and formulas, on any library's arrays."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

from mvnorm import _formulas
from mvnorm._libraries import check_array, check_output, is_instance, library_of
from mvnorm._native import Error
from mvnorm._options import Axes, Options, check_fused, chosen_axes, results


def normalize(
    x: Any,
    *,
    axes: Axes = None,
    groups: int | None = None,
    channel_axis: int = 1,
    scale: Any = None,
    bias: Any = None,
    residual: Any = None,
    mean: bool = True,
    variance: bool = True,
    eps: float = 1e-5,
    eps_outside: bool = False,
    scale_offset: float = 0.0,
    round_before_scale: bool = False,
    activation: str | None = None,
    alpha: float | None = None,
    nan_to_zero: bool = False,
    batch_invariant: bool = False,
    out_dtype: Any = None,
    sum_dtype: Any = None,
    out_scale: Any = None,
) -> Any:
    """Computes `activation(z * (scale + scale_offset) + bias)`, where z is `x + residual`, normalized in each set.

    A set spans `axes` (the last by default), or is one of `groups` groups of channels in one sample. The arrays are
    read where they lie, on the CPU or an NVIDIA GPU, and the results are of x's kind.

    Returns y. With a residual, `x + residual` follows it in a tuple, and so do the scales that were computed for a
    quantized y with no `out_scale`. Raises `mvnorm.Error` for a call that makes no sense.
    """
    if is_instance(x, "torch", "Tensor"):
        arguments = dict(locals())
        import mvnorm.torch

        return mvnorm.torch.normalize(**arguments)

    options = Options(
        chosen_axes(axes, groups), groups, channel_axis, mean, variance, eps, eps_outside, scale_offset,
        round_before_scale, activation, alpha, nan_to_zero, batch_invariant,
    )  # fmt: skip
    library = library_of("x", x)
    inputs = {"x": x, "residual": residual, "scale": scale, "bias": bias, "out_scale": out_scale}
    for name, array in inputs.items():
        if array is not None:
            check_array(name, array)
    check_fused(residual, sum_dtype, None if out_scale is None else out_scale.shape)
    with library.on_device():
        y = library.empty(x.shape, x.dtype if out_dtype is None else library.dtype("out_dtype", out_dtype))
        total = row_scale = None
        if residual is not None:
            dtype = residual.dtype if sum_dtype is None else library.dtype("sum_dtype", sum_dtype)
            total = library.empty(x.shape, dtype)
        if library.is_quantized(y.dtype) and out_scale is None:
            row_scale = library.empty(options.sets(x.shape, keep_axes=True), library.namespace.float32)
        library.native().run("normalize", options, inputs | {"y": y, "sum": total, "row_scale": row_scale})
    return results(y, total, row_scale)


def evaluate(
    formula: str,
    inputs: Mapping[str, Any],
    *,
    axes: Axes = None,
    groups: int | None = None,
    channel_axis: int = 1,
    eps: float = 1e-5,
    batch_invariant: bool = False,
    out: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Computes a formula such as `y = rms(x) * weight * silu(gate)`, and returns each of its outputs by name.

    `inputs` has an array or a number for each of the text's inputs. The sets are chosen as for `normalize`. `out` has
    arrays to write outputs into, which may be inputs too; the other outputs are new arrays of the inputs' kind.
    Raises `mvnorm.Error`, before anything is written, for a call that makes no sense.
    """
    out = {} if out is None else out
    input_names, output_names = _formulas.check_names(formula, inputs, out)
    scalars = {name: float(inputs[name]) for name in input_names if isinstance(inputs[name], Real)}
    arrays = {name: inputs[name] for name in input_names if name not in scalars}
    if not arrays:
        raise Error("every input is a number; pass an array")
    lead = max(arrays, key=lambda name: getattr(arrays[name], "ndim", 0))
    if is_instance(arrays[lead], "torch", "Tensor"):
        import mvnorm.torch

        return mvnorm.torch.evaluate(
            formula, inputs, axes=axes, groups=groups, channel_axis=channel_axis, eps=eps,
            batch_invariant=batch_invariant, out=out,
        )  # fmt: skip

    library = library_of(lead, arrays[lead])
    for name, array in arrays.items():
        check_array(name, array)
    for name, array in out.items():
        check_output(name, array)
    options = Options(chosen_axes(axes, groups), groups, channel_axis, eps=eps, batch_invariant=batch_invariant)
    forms = tuple(
        (name, library.type_name(array.dtype), tuple(array.shape), getattr(array, "strides", None))
        for name, array in arrays.items()
    )
    shapes = {name: shape for name, _, shape, _ in forms}
    with library.on_device():
        fresh = {
            name: library.empty_in_order(shape, library.named_type(name, dtype), order)
            for name, dtype, shape, order in _formulas.outputs(formula, options, forms, shapes)[1]
            if name not in out
        }
        library.native().evaluate(_formulas.parse(formula), "normalize", options, arrays | scalars, fresh, dict(out))
    return {name: out[name] if name in out else fresh[name] for name in output_names}
