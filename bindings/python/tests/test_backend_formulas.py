"""The benchmark's formulas become one call each, and compute what PyTorch does."""

import sys
from pathlib import Path

import pytest
import torch
from backend_runs import as_if_on_a_gpu, compiled, outcome, watching
from torch import Tensor

sys.path.append(str(Path(__file__).resolve().parents[3] / "bench"))

from formulas import FORMULAS, Formula, affine, angles, data, heads, image, near, two, unet

F32 = torch.float32
SMALL = {
    "add_rms": lambda: (*two(5, 64), near(1, 64)),
    "sandwich": lambda: (*two(5, 64), near(0, 64), near(0, 64)),
    "qk_rope": lambda: heads(3),
    "rms_rope_halves": lambda: (data(5, 3, 32), near(1, 32), *angles(5, 1, 32)),
    "rms_rope_pairs": lambda: (data(5, 3, 32), near(1, 32), *angles(5, 1, 32, dtype=F32)),
    "gate_after": lambda: (*two(5, 3, 32), near(1, 32)),
    "gate_before": lambda: (*two(5, 128), near(1, 128)),
    "adaln_zero": lambda: (*two(2, 5, 64), near(0, 2, 192)),
    "bias_dropout_add": lambda: (*two(5, 64), torch.rand(5, 64) < 0.9, near(0, 64), *affine(64)),
    "layer_scale": lambda: (data(5, 64), data(5, 64, dtype=F32), near(1, 64, dtype=F32), *affine(64, F32)),
    "add_rms_fp8_blocks": lambda: (*two(5, 256), near(1, 256)),
    "modulate_fp8_rows": lambda: (data(2, 5, 64), near(0, 2, 1, 64), near(0, 2, 1, 64)),
    "time_group_silu": lambda: unet(2, 64, 3),
    "add_group_silu": lambda: (image(1, 64, 3, 5), image(1, 64, 3, 5), near(0, 64), *affine(64)),
    "group_modulate_silu": lambda: (image(2, 64, 3, 5), *affine(64), near(0, 2, 128)),
    "channel_rms_silu": lambda: (data(1, 24, 2, 3, 5), near(1, 24)),
    "batch_add_relu": lambda: (image(4, 16, 3, 5), image(4, 16, 3, 5), *affine(16, F32)),
}
# Inductor is as fast on these: rows of a power of two with pointwise neighbours, in inference.
TIES = {"add-rms", "gate-after", "layer-scale"}
DISTINCT = {(formula.function, formula.group == "train"): formula for formula in FORMULAS}.values()


def for_training(formula: Formula, arguments: tuple[Tensor, ...]) -> list[Tensor]:
    names = formula.function.__code__.co_varnames
    learns = [formula.group == "train" and name not in ("cos", "sin", "keep") for name in names]
    return [tensor.detach().requires_grad_(wanted) for tensor, wanted in zip(arguments, learns, strict=False)]


@pytest.mark.parametrize("formula", DISTINCT, ids=lambda formula: formula.name)
def test_a_formula_is_one_call_and_as_exact_as_eager(formula: Formula, device: str) -> None:
    """By the benchmark's rule: at most twice as far from f64 as eager PyTorch is, or within a bf16 rounding."""
    narrow = tuple(tensor.to(device) for tensor in SMALL[formula.function.__name__]())
    wide = tuple(tensor.double() if tensor.is_floating_point() else tensor for tensor in narrow)

    def results(function: object, arguments: tuple[Tensor, ...]) -> list[Tensor]:
        def dequantized(*tensors: Tensor) -> tuple[Tensor, ...]:
            return formula.dequantize(*function(*tensors))

        return [tensor.double() for tensor in outcome(dequantized, for_training(formula, arguments))]

    with watching("eager" if device == "cpu" else "inductor") as seen:
        ours = results(compiled(formula.function), narrow)
    assert [call for call in seen.calls if call != "laid_out"] == ["evaluate"]
    for actual, eager, exact in zip(
        ours, results(formula.function, narrow), results(formula.function, wide), strict=True
    ):
        assert (actual - exact).norm() <= max(2 * (eager - exact).norm(), 4e-3 * exact.norm())


@pytest.mark.parametrize("formula", FORMULAS, ids=lambda formula: formula.name)
def test_at_full_size_on_a_gpu_only_ties_are_declined(formula: Formula) -> None:
    with torch.device("meta"):
        blanks = formula.make()
    with as_if_on_a_gpu() as seen:
        arguments = [torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype) for tensor in blanks]
        compiled(formula.function, options={})(*for_training(formula, arguments))
    if formula.name in TIES:
        assert seen.reasons == ["is on rows of a power of two with pointwise neighbours, where Inductor is as fast"]
    else:
        assert seen.calls == ["evaluate"]
