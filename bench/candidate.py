"""mvn as a peer of the benchmark. See `peers.py` for the protocol.

`peer` launches as `mvnorm.torch` does, on kernels that serve many sizes. `exact` has those that Rust's `prepare`
compiles for one shape.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from cases import EPS

if TYPE_CHECKING:
    from cases import Bind, Case, Outputs, Run, Tensors

    Launch = Callable[[], None]
    Launcher = Callable[[Case, str, Tensors], Launch]

# Unless the package is installed, it is the one that bindings/python/build-in-place.sh leaves in the checkout.
sys.path.append(str(Path(__file__).resolve().parent.parent / "bindings/python/python"))

from mvnorm import _native
from mvnorm._options import Options, chosen_axes
from mvnorm.torch import _steps

ROLES = {"x": "x", "w": "scale", "b": "bias", "residual": "residual", "scale": "out_scale", "dy": "dy"}
DTYPE_NAMES = {torch.float16: "f16", torch.bfloat16: "bf16", torch.float32: "f32", torch.float8_e4m3fn: "f8e4m3"}
DENSE = {"out_scale", "mean", "rstd", "dscale", "dbias"}


def make_outputs(case: Case, x: torch.Tensor) -> Tensors:
    """Laid out like x, in the order of `cases.expected`."""
    dtypes = {"y": torch.float8_e4m3fn if case.fusion == "fp8" else x.dtype}
    if case.fusion == "residual":
        dtypes["sum"] = x.dtype
    return {role: torch.empty_like(x, dtype=dtype) for role, dtype in dtypes.items()}


def make_statistics(case: Case, x: torch.Tensor) -> Tensors:
    """What the forward step saves for the backward one."""
    if case.groups:
        sets = case.shape[0] * case.groups
    else:
        sets = x.numel() // math.prod(case.shape[axis] for axis in case.axes or [-1])
    roles = ["rstd"] if case.op == "rms" else ["mean", "rstd"]
    return {role: torch.empty(sets, dtype=torch.float32, device=x.device) for role in roles}


def options(case: Case) -> Options:
    return Options(
        chosen_axes(case.axes, case.groups),
        case.groups,
        mean=case.op != "rms",
        eps=EPS,
        scale_offset=1.0 if case.fusion == "modulate" else 0.0,
        activation=case.activation,
    )


def on_demand(case: Case, step: str, tensors: Tensors) -> Launch:
    return partial(_steps.launch, step, options(case), dict(tensors))


def memory(t: torch.Tensor) -> tuple[int, int]:
    """The address of the first element, and the bytes from there to the end of the storage."""
    return t.data_ptr(), t.untyped_storage().nbytes() - t.storage_offset() * t.element_size()


def prepared(case: Case, step: str, tensors: Tensors) -> Launch:
    chosen, device = options(case), tensors["x"].device
    operation = _native.Prepared(
        {
            role: (DTYPE_NAMES[t.dtype], tuple(t.shape), None if role in DENSE else t.stride())
            for role, t in tensors.items()
            if not role.startswith("given_")
        },
        device=device.index,
        axes=case.axes,
        groups=case.groups,
        mean=chosen.mean,
        scale_offset=chosen.scale_offset,
        activation=case.activation,
        step=step,
    )
    tensors = tensors | {"workspace": torch.empty(operation.workspace_bytes(), dtype=torch.uint8, device=device)}

    def launch() -> None:
        buffers = {role: memory(t) for role, t in tensors.items()}
        operation.launch(torch.cuda.current_stream().cuda_stream, buffers, epsilon=EPS)

    return launch


def bind_step(launcher: Launcher, case: Case, step: str, inputs: Tensors, outputs: Tensors) -> Run:
    launch = launcher(case, step, inputs | outputs)

    def run() -> Outputs:
        launch()
        return tuple(outputs.values())

    return run


def bind_backward(launcher: Launcher, case: Case, inputs: Tensors) -> Run:
    """Runs the forward step once, for its statistics."""
    x = inputs["x"]
    statistics = make_statistics(case, x)
    forward_inputs = {role: t for role, t in inputs.items() if role != "dy"}
    forward = bind_step(launcher, case, "normalize", forward_inputs, make_outputs(case, x) | statistics)
    forward()
    # The backward step may run on another stream, and the forward kernels may be unloaded on return.
    torch.cuda.synchronize()
    saved = {f"given_{role}": t for role, t in statistics.items()}
    gradients = {f"d{role}": torch.empty_like(inputs[role]) for role in ("x", "scale", "bias") if role in inputs}
    return bind_step(launcher, case, "backward", inputs | saved, gradients)


def bind(launcher: Launcher, case: Case, tensors: Tensors) -> Run:
    # The runtime takes the first tensor for x.
    inputs = {role: tensors[name] for name, role in ROLES.items() if name in tensors}
    if case.backward:
        return bind_backward(launcher, case, inputs)
    return bind_step(launcher, case, "normalize", inputs, make_outputs(case, inputs["x"]))


def peer(case: Case) -> Bind:
    return partial(bind, on_demand, case)


def exact(case: Case) -> Bind:
    if not hasattr(_native, "Prepared"):
        raise RuntimeError("a wheel lacks the exact kernels; uninstall it, and run bindings/python/build-in-place.sh")
    return partial(bind, prepared, case)
