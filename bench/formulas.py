"""Norms with what surrounds them, written in plain PyTorch the way model code writes them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

Tensors = tuple[Tensor, ...]

EPS = 1e-6


@dataclass(frozen=True)
class Formula:
    """`make` gives the arguments of `function`, which returns a tuple."""

    name: str
    group: str  # infer | image | decode | train
    function: Callable[..., Tensors]
    make: Callable[..., Tensors]
    dequantize: Callable[..., Tensors] = lambda *outputs: outputs
    moves: int | None = None  # in training, how many tensors the size of the first must move in both passes together


def data(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    per_set = torch.rand(*shape[:-1], 1)
    return (torch.randn(shape) * (0.5 + 2 * per_set) + per_set).to(dtype)


def image(*shape: int) -> Tensor:
    layout = torch.channels_last if len(shape) == 4 else torch.channels_last_3d
    return data(*shape).contiguous(memory_format=layout)


def near(centre: float, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return (centre + 0.2 * torch.randn(shape)).to(dtype)


def angles(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensors:
    angle = 6.3 * torch.rand(shape)
    return angle.cos().to(dtype), angle.sin().to(dtype)


def rms(x: Tensor) -> Tensor:
    x = x.float()
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + EPS)


def add_rms(x: Tensor, residual: Tensor, w: Tensor) -> Tensors:
    total = x + residual
    return w * rms(total).to(x.dtype), total


def sandwich(x: Tensor, residual: Tensor, w1: Tensor, w2: Tensor) -> Tensors:
    """Gemma: a norm on each side of the residual."""
    total = residual + (rms(x) * (1 + w1.float())).to(x.dtype)
    return (rms(total) * (1 + w2.float())).to(x.dtype), total


def rms_rope_halves(x: Tensor, w: Tensor, cos: Tensor, sin: Tensor) -> Tensors:
    """Qwen3: a norm for each head, then a rotation that pairs the head's two halves."""
    y = w * rms(x).to(x.dtype)
    low, high = y.chunk(2, -1)
    return (y * cos + torch.cat((-high, low), -1) * sin,)


def qk_rope(qkv: Tensor, wq: Tensor, wk: Tensor, cos: Tensor, sin: Tensor) -> Tensors:
    """The same on the 32 query and 8 key heads of a packed projection."""
    return rms_rope_halves(qkv[:, :32], wq, cos, sin) + rms_rope_halves(qkv[:, 32:40], wk, cos, sin)


def rms_rope_pairs(x: Tensor, w: Tensor, cos: Tensor, sin: Tensor) -> Tensors:
    """Flux: the rotation pairs neighbours, and is in f32."""
    y = F.rms_norm(x, x.shape[-1:], w, EPS)
    even, odd = y.unflatten(-1, (-1, 2)).unbind(-1)
    turned = torch.stack((-odd, even), -1).flatten(-2)
    return ((y.float() * cos + turned.float() * sin).to(x.dtype),)


def gate_after(x: Tensor, gate: Tensor, w: Tensor) -> Tensors:
    """Gated DeltaNet."""
    return (((w * rms(x).to(x.dtype)) * F.silu(gate.float())).to(x.dtype),)


def gate_before(x: Tensor, gate: Tensor, w: Tensor) -> Tensors:
    """Mamba 2, with eight groups."""
    gated = (x.float() * F.silu(gate.float())).unflatten(-1, (8, -1))
    return (w * rms(gated).flatten(-2).to(x.dtype),)


def adaln_zero(x: Tensor, residual: Tensor, modulation: Tensor) -> Tensors:
    """A diffusion transformer's gate, residual, norm and modulation."""
    gate, scale, shift = modulation[:, None].chunk(3, -1)
    total = residual + gate * x
    return F.layer_norm(total, total.shape[-1:], eps=EPS) * (1 + scale) + shift, total


def bias_dropout_add(x: Tensor, residual: Tensor, keep: Tensor, bias: Tensor, w: Tensor, b: Tensor) -> Tensors:
    """BERT, with the mask given."""
    return (F.layer_norm((x + bias) * keep / 0.9 + residual, x.shape[-1:], w, b, EPS),)


def layer_scale(x: Tensor, residual: Tensor, gamma: Tensor, w: Tensor, b: Tensor) -> Tensors:
    """DINOv2 under autocast: an f32 stream and bf16 branches."""
    total = residual + gamma * x
    return F.layer_norm(total, total.shape[-1:], w, b, EPS).to(x.dtype), total


def add_rms_fp8_blocks(x: Tensor, residual: Tensor, w: Tensor) -> Tensors:
    """DeepSeek: an f32 scale for every 128 elements."""
    y, total = add_rms(x, residual, w)
    blocks = y.float().unflatten(-1, (-1, 128))
    scales = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-4) / 448
    return (blocks / scales).to(torch.float8_e4m3fn).flatten(-2), scales.squeeze(-1), total


def modulate_fp8_rows(x: Tensor, scale: Tensor, shift: Tensor) -> Tensors:
    y = (F.layer_norm(x, x.shape[-1:], eps=EPS) * (1 + scale) + shift).float()
    scales = y.abs().amax(-1, keepdim=True).clamp(min=1e-4) / 448
    return (y / scales).to(torch.float8_e4m3fn), scales


def from_blocks(q: Tensor, scales: Tensor, *rest: Tensor) -> Tensors:
    return q.double() * scales.double().repeat_interleave(q.shape[-1] // scales.shape[-1], -1), *rest


def time_group_silu(x: Tensor, bias: Tensor, time: Tensor, w: Tensor, b: Tensor) -> Tensors:
    """A U-Net's block: the convolution's bias and the time embedding come first."""
    return (F.silu(F.group_norm(x + bias[:, None, None] + time[:, :, None, None], 32, w, b, EPS)),)


def add_group_silu(x: Tensor, skip: Tensor, bias: Tensor, w: Tensor, b: Tensor) -> Tensors:
    """Between two blocks of a VAE."""
    total = skip + (x + bias[:, None, None])
    return F.silu(F.group_norm(total, 32, w, b, EPS)), total


def group_modulate_silu(x: Tensor, w: Tensor, b: Tensor, modulation: Tensor) -> Tensors:
    scale, shift = modulation[:, :, None, None].chunk(2, 1)
    return (F.silu(F.group_norm(x, 32, w, b, EPS) * (1 + scale) + shift),)


def channel_rms_silu(x: Tensor, w: Tensor) -> Tensors:
    """Wan's video VAE."""
    return (F.silu(F.normalize(x, dim=1) * x.shape[1] ** 0.5 * w[:, None, None, None]),)


def batch_add_relu(x: Tensor, skip: Tensor, w: Tensor, b: Tensor) -> Tensors:
    """ResNet in training."""
    return (F.relu(F.batch_norm(x, None, None, w, b, True) + skip),)


def two(*shape: int) -> Tensors:
    return data(*shape), data(*shape)


def affine(width: int, dtype: torch.dtype = torch.bfloat16) -> Tensors:
    return near(1, width, dtype=dtype), near(0, width, dtype=dtype)


def heads(tokens: int) -> Tensors:
    return data(tokens, 48, 128)[:, :40], near(1, 128), near(1, 128), *angles(tokens, 1, 128)


def dit() -> Tensors:
    return *two(2, 4096, 3072), near(0, 2, 3 * 3072)


def bert() -> Tensors:
    return *two(16384, 1024), torch.rand(16384, 1024) < 0.9, near(0, 1024), *affine(1024)


def dino() -> Tensors:
    return (
        data(16448, 1024),
        data(16448, 1024, dtype=torch.float32),
        near(1, 1024, dtype=torch.float32),
        *affine(1024, torch.float32),
    )


def unet(n: int, c: int, side: int) -> Tensors:
    return image(n, c, side, side), near(0, c), near(0, n, c), *affine(c)


FORMULAS = [
    Formula("add-rms", "infer", add_rms, lambda: (*two(8192, 4096), near(1, 4096))),
    Formula("sandwich", "infer", sandwich, lambda: (*two(8192, 3584), near(0, 3584), near(0, 3584))),
    Formula("qk-rope", "infer", qk_rope, lambda: heads(8192)),
    Formula(
        "rope-pairs",
        "infer",
        rms_rope_pairs,
        lambda: (data(4608, 24, 128), near(1, 128), *angles(4608, 1, 128, dtype=torch.float32)),
    ),
    Formula("gate-after", "infer", gate_after, lambda: (*two(8192, 32, 128), near(1, 128))),
    Formula("gate-before", "infer", gate_before, lambda: (*two(4096, 8192), near(1, 8192))),
    Formula("adaln-zero", "infer", adaln_zero, dit),
    Formula("layer-scale", "infer", layer_scale, dino),
    Formula(
        "fp8-blocks", "infer", add_rms_fp8_blocks, lambda: (*two(4096, 7168), near(1, 7168)), dequantize=from_blocks
    ),
    Formula(
        "fp8-rows",
        "infer",
        modulate_fp8_rows,
        lambda: (data(2, 4096, 3072), near(0, 2, 1, 3072), near(0, 2, 1, 3072)),
        dequantize=from_blocks,
    ),
    Formula("unet-small", "image", time_group_silu, lambda: unet(2, 1280, 32)),
    Formula("unet-large", "image", time_group_silu, lambda: unet(8, 320, 128)),
    Formula(
        "vae-add",
        "image",
        add_group_silu,
        lambda: (image(1, 256, 256, 256), image(1, 256, 256, 256), near(0, 256), *affine(256)),
    ),
    Formula(
        "ada-group", "image", group_modulate_silu, lambda: (image(16, 256, 64, 64), *affine(256), near(0, 16, 512))
    ),
    Formula("video-rms", "image", channel_rms_silu, lambda: (data(1, 192, 4, 240, 416), near(1, 192))),
    Formula("d-add-rms", "decode", add_rms, lambda: (*two(16, 4096), near(1, 4096))),
    Formula("d-sandwich", "decode", sandwich, lambda: (*two(4, 3584), near(0, 3584), near(0, 3584))),
    Formula("d-qk-rope", "decode", qk_rope, lambda: heads(16)),
    Formula(
        "d-fp8-blocks", "decode", add_rms_fp8_blocks, lambda: (*two(32, 7168), near(1, 7168)), dequantize=from_blocks
    ),
    Formula("t-add-rms", "train", add_rms, lambda: (*two(8192, 4096), near(1, 4096)), moves=8),
    Formula(
        "t-rope", "train", rms_rope_halves, lambda: (data(8192, 32, 128), near(1, 128), *angles(8192, 1, 128)), moves=5
    ),
    Formula("t-gate-after", "train", gate_after, lambda: (*two(8192, 32, 128), near(1, 128)), moves=8),
    Formula("t-adaln-zero", "train", adaln_zero, dit, moves=10),
    Formula("t-bert", "train", bias_dropout_add, bert, moves=9),
    Formula("t-unet", "train", time_group_silu, lambda: unet(8, 320, 64), moves=5),
    Formula(
        "t-batch-relu",
        "train",
        batch_add_relu,
        lambda: (image(64, 512, 28, 28), image(64, 512, 28, 28), *affine(512, torch.float32)),
        moves=8,
    ),
]
