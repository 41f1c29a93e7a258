"""The functions of `formulas.py` as mvn's formulas, written by hand.

Each has the name, the arguments and the results of the PyTorch function that it stands for, and is one call of mvn.
"""

import sys
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor

# Unless the package is installed, it is the one that bindings/python/build-in-place.sh leaves in the checkout.
sys.path.append(str(Path(__file__).resolve().parent.parent / "bindings/python/python"))

import mvnorm.torch

Results = tuple[Tensor, ...]

QUERY_HEADS = 32
KEY_HEADS = 8

evaluate = partial(mvnorm.torch.evaluate, eps=1e-6)


def add_rms(x: Tensor, h: Tensor, w: Tensor) -> Results:
    out = evaluate("sum = x + h; y = w * rms(sum) as bf16", {"x": x, "h": h, "w": w})
    return out["y"], out["sum"]


def sandwich(x: Tensor, h: Tensor, a: Tensor, b: Tensor) -> Results:
    text = "sum = h + (rms(x) * (1 + a)) as bf16; y = rms(sum) * (1 + b)"
    out = evaluate(text, {"x": x, "h": h, "a": a, "b": b})
    return out["y"], out["sum"]


def rms_rope_halves(x: Tensor, w: Tensor, cos: Tensor, sin: Tensor) -> Results:
    text = "let n = (rms(x) as bf16 * w) as bf16; y = n * cos + rotate(n, 64) * sin"
    return (evaluate(text, {"x": x, "w": w, "cos": cos, "sin": sin})["y"],)


@cache
def query_heads(device: torch.device) -> Tensor:
    return torch.tensor([[head < QUERY_HEADS] for head in range(QUERY_HEADS + KEY_HEADS)], device=device)


def qk_rope(qkv: Tensor, wq: Tensor, wk: Tensor, cos: Tensor, sin: Tensor) -> Results:
    text = """
        let w = if is_query != 0 { wq } else { wk };
        let n = (rms(x) as bf16 * w) as bf16;
        y = n * cos + rotate(n, 64) * sin;
    """
    x, is_query = qkv[:, : QUERY_HEADS + KEY_HEADS], query_heads(qkv.device)
    y = evaluate(text, {"x": x, "is_query": is_query, "wq": wq, "wk": wk, "cos": cos, "sin": sin})["y"]
    return y[:, :QUERY_HEADS], y[:, QUERY_HEADS:]


def rms_rope_pairs(x: Tensor, w: Tensor, cos: Tensor, sin: Tensor) -> Results:
    text = "let n = (rms(x) * w) as bf16; y = n * cos + rotate(n, 1) * sin"
    return (evaluate(text, {"x": x, "w": w, "cos": cos, "sin": sin})["y"],)


def gate_after(x: Tensor, gate: Tensor, w: Tensor) -> Results:
    return (evaluate("y = (rms(x) as bf16 * w) as bf16 * silu(gate)", {"x": x, "gate": gate, "w": w})["y"],)


def gate_before(x: Tensor, gate: Tensor, w: Tensor) -> Results:
    in_groups = {name: t.unflatten(-1, (8, -1)) for name, t in {"x": x, "gate": gate, "w": w}.items()}
    return (evaluate("y = rms(x * silu(gate)) as bf16 * w", in_groups)["y"].flatten(-2),)


def adaln_zero(x: Tensor, h: Tensor, modulation: Tensor) -> Results:
    text = "sum = h + gate * x; y = norm(sum) * (1 + scale) + shift"
    gate, scale, shift = modulation.unsqueeze(1).chunk(3, -1)
    out = evaluate(text, {"x": x, "h": h, "gate": gate, "scale": scale, "shift": shift})
    return out["y"], out["sum"]


def bias_dropout_add(x: Tensor, h: Tensor, keep: Tensor, bias: Tensor, w: Tensor, b: Tensor) -> Results:
    text = "y = norm((x + bias) * keep / 0.9 + h) * w + b"
    return (evaluate(text, {"x": x, "h": h, "keep": keep, "bias": bias, "w": w, "b": b})["y"],)


def layer_scale(x: Tensor, h: Tensor, gamma: Tensor, w: Tensor, b: Tensor) -> Results:
    text = "sum = h + gamma * x; y = (norm(sum) * w + b) as bf16"
    out = evaluate(text, {"x": x, "h": h, "gamma": gamma, "w": w, "b": b})
    return out["y"], out["sum"]


def add_rms_fp8_blocks(x: Tensor, h: Tensor, w: Tensor) -> Results:
    text = """
        sum = x + h;
        let n = (rms(sum) as bf16 * w) as bf16;
        scales = max(amax(n, 128), 1e-4) / 448;
        q = (n / scales) as f8e4m3;
    """
    out = evaluate(text, {"x": x, "h": h, "w": w})
    return out["q"], out["scales"], out["sum"]


def modulate_fp8_rows(x: Tensor, scale: Tensor, shift: Tensor) -> Results:
    text = """
        let y = norm(x) * (1 + scale) + shift;
        scales = max(amax(y), 1e-4) / 448;
        q = (y / scales) as f8e4m3;
    """
    out = evaluate(text, {"x": x, "scale": scale, "shift": shift})
    return out["q"], out["scales"]


def time_group_silu(x: Tensor, bias: Tensor, time: Tensor, w: Tensor, b: Tensor) -> Results:
    inputs = {"x": x, "bias": bias, "time": time[..., None, None], "w": w, "b": b}
    return (evaluate("y = silu(norm(x + (bias + time)) * w + b)", inputs, groups=32)["y"],)


def add_group_silu(x: Tensor, skip: Tensor, bias: Tensor, w: Tensor, b: Tensor) -> Results:
    text = "sum = skip + (x + bias); y = silu(norm(sum) * w + b)"
    out = evaluate(text, {"x": x, "skip": skip, "bias": bias, "w": w, "b": b}, groups=32)
    return out["y"], out["sum"]


def group_modulate_silu(x: Tensor, w: Tensor, b: Tensor, modulation: Tensor) -> Results:
    text = "y = silu((norm(x) * w + b) * (1 + scale) + shift)"
    scale, shift = modulation[:, :, None, None].chunk(2, 1)
    return (evaluate(text, {"x": x, "w": w, "b": b, "scale": scale, "shift": shift}, groups=32)["y"],)


def channel_rms_silu(x: Tensor, w: Tensor) -> Results:
    # `F.normalize` keeps the length above 1e-12, which is a mean square of 1e-24 over the number of channels.
    inputs = {"x": x, "w": w[:, None, None, None]}
    return (evaluate("y = silu(rms(x) * w)", inputs, axes=1, eps=1e-24 / len(w))["y"],)


def batch_add_relu(x: Tensor, skip: Tensor, w: Tensor, b: Tensor) -> Results:
    inputs = {"x": x, "skip": skip, "w": w.view(-1, 1, 1), "b": b.view(-1, 1, 1)}
    return (evaluate("y = relu(norm(x) * w + b + skip)", inputs, axes=(0, 2, 3), eps=1e-5)["y"],)


def by_hand(function: Callable[..., Results]) -> Callable[..., Results]:
    if function.__name__ not in globals():
        raise NotImplementedError(f"no formula is written for {function.__name__}")
    written: Callable[..., Results] = globals()[function.__name__]
    return written


COMPILERS = {"mvn": by_hand}
