"""Each step of the operation on tensors: it allocates the outputs, and has `run` fill them.

A compiler passes a `run` that does nothing, so the outputs that it plans for are laid out as the real ones are.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mvnorm import _native
from mvnorm._options import Options
from mvnorm.torch._layouts import empty_like

Run = Callable[..., None]
# y, sum, row_scale, and the statistics: every set's mean, unless it is off, and then every set's rstd.
Outputs = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]

PLAIN_TYPES = (Tensor, torch.nn.Parameter)

LIBRARY = _native.Library(
    Tensor,
    # `current_stream` takes microseconds to make its object. Builds for the CPU lack the raw form.
    getattr(torch._C, "_cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream),
    lambda x, size: x.new_empty(size, dtype=torch.uint8),
)


def launch(step: str, options: Options, arrays: dict[str, Tensor | None], shards: int = 0) -> None:
    try:
        LIBRARY.run(step, options, arrays, shards)
    except _native.Error:
        # Outputs are fresh, so they are aligned.
        if not (copies := aligned_copies(arrays)):
            raise
        LIBRARY.run(step, options, arrays | copies, shards)


def aligned_copies(inputs: Mapping[str, Any]) -> dict[str, Tensor]:
    """Of those that are not aligned to their elements, as the weights of a mapped safetensors file can be.

    Looking only after a refusal costs the usual call nothing.
    """
    return {name: t.clone() for name, t in inputs.items() if isinstance(t, Tensor) and t.data_ptr() % t.itemsize}


def forward(
    run: Run,
    x: Tensor,
    residual: Tensor | None,
    scale: Tensor | None,
    bias: Tensor | None,
    out_scale: Tensor | None,
    given_moments: Tensor | None,
    out_dtype: torch.dtype | None,
    sum_dtype: torch.dtype | None,
    saves_statistics: bool,
    options: Options,
) -> Outputs:
    y = empty_like(x, out_dtype, options.layout)
    arrays = {"x": x, "scale": scale, "bias": bias, "y": y}
    total = row_scale = statistics = None
    if residual is not None:
        arrays["residual"] = residual
        arrays["sum"] = total = empty_like(x, sum_dtype or residual.dtype, options.layout)
    if out_scale is not None:
        arrays["out_scale"] = out_scale
    elif out_dtype is not None and out_dtype.itemsize == 1:
        arrays["row_scale"] = row_scale = x.new_empty(options.sets(x.shape, keep_axes=True), dtype=torch.float32)
    if saves_statistics:
        size = (2 if options.mean else 1) * math.prod(options.sets(x.shape))
        arrays["statistics"] = statistics = x.new_empty(size, dtype=torch.float32)
    if given_moments is not None:
        arrays["given_moments"] = given_moments.contiguous()
    run("normalize" if given_moments is None else "apply", options, arrays)
    return y, total, row_scale, statistics


def backward(
    run: Run,
    dy: Tensor,
    dsum: Tensor | None,
    x: Tensor,
    residual: Tensor | None,
    total: Tensor | None,
    scale: Tensor | None,
    bias: Tensor | None,
    statistics: Tensor,
    dx_dtype: torch.dtype | None,
    wanted: Sequence[bool],
    options: Options,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """dx, dscale and dbias, each if it is `wanted`. Of `total`, only the type matters."""
    dx = empty_like(x, dx_dtype, options.layout) if wanted[0] else None
    dscale = scale.new_empty(scale.shape) if scale is not None and wanted[1] else None
    dbias = bias.new_empty(bias.shape) if bias is not None and wanted[2] else None
    arrays = {
        "x": x, "residual": residual, "sum": total, "scale": scale, "bias": bias, "statistics": statistics,
        "dy": dy, "dsum": dsum if wanted[0] else None, "dx": dx, "dscale": dscale, "dbias": dbias,
    }  # fmt: skip
    run("backward", options, arrays)
    return dx, dscale, dbias


def moments(run: Run, x: Tensor, residual: Tensor | None, options: Options) -> Tensor:
    result = x.new_empty((*options.sets(x.shape), 3), dtype=torch.float64)
    run("moments", options, {"x": x, "residual": residual, "moments": result})
    return result


def merge(run: Run, shards: Tensor) -> Tensor:
    merged = shards.new_empty(shards.shape[1:])
    sets = merged.view(-1, 3)
    # The step reads no x, and takes from it only the number of sets.
    arrays = {"x": sets.view(torch.float32), "shards": shards.contiguous().view(-1), "moments": sets}
    run("merge", Options((-1,)), arrays, shards.shape[0])
    return merged
