"""Each formula of the manual's page on models computes what that model's own code does."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pytest
import torch
from torch import Tensor, nn
from torch.nn import functional

import mvnorm.torch as mvn

PAGE = (Path(__file__).resolve().parents[3] / "docs/models.md").read_text(encoding="utf-8")
FORMULAS = dict(re.findall(r"^### (.*?)\n.*?^```text\n(.*?)^```$", PAGE, re.MULTILINE | re.DOTALL))
EPS = 1e-6

ROWS, WIDTH = (6, 256), (256,)
HEADS, ANGLES = (6, 4, 128), (6, 1, 128)
TOKENS, SAMPLES = (2, 5, 64), (2, 1, 64)
IMAGE, CHANNELS, PLANES = (2, 64, 5, 7), (64,), (64, 1, 1)


def hugging_face(model: str) -> Any:
    return pytest.importorskip(f"transformers.models.{model}.modeling_{model}")


def run(module: nn.Module, *arguments: Tensor, **parameters: Tensor) -> Tensor:
    return torch.func.functional_call(module, parameters, arguments)


def llama(h: Tensor, x: Tensor, weight: Tensor) -> list[Tensor]:
    return [h + x, run(hugging_face("llama").LlamaRMSNorm(WIDTH, EPS), h + x, weight=weight)]


def gemma(h: Tensor, x: Tensor, post: Tensor, pre: Tensor) -> list[Tensor]:
    norm = hugging_face("gemma2").Gemma2RMSNorm(WIDTH, EPS)
    total = h + run(norm, x, weight=post)
    return [total, run(norm, total, weight=pre)]


def qwen(q: Tensor, weight: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    qwen3 = hugging_face("qwen3")
    n = run(qwen3.Qwen3RMSNorm(128, EPS), q, weight=weight)
    return [qwen3.apply_rotary_pos_emb(n, n, cos[:, 0], sin[:, 0])[0]]


def mamba(x: Tensor, gate: Tensor, weight: Tensor) -> list[Tensor]:
    norm = hugging_face("mamba2").Mamba2RMSNormGated(WIDTH, group_size=WIDTH[0], eps=EPS)
    return [run(norm, x, gate, weight=weight)]


def quantized(block: int, rounded: Callable[[Tensor], Tensor]) -> Callable[..., list[Tensor]]:
    def reference(x: Tensor, weight: Tensor) -> list[Tensor]:
        blocks = functional.rms_norm(x.float(), WIDTH, weight.float(), EPS).bfloat16().float().unflatten(1, (-1, block))
        scales = rounded(blocks.abs().amax(2, keepdim=True).clamp(min=1e-4) / 448)
        return [scales.squeeze(2), (blocks / scales).flatten(1).to(torch.float8_e4m3fn)]

    return reference


def bert(
    x: Tensor, linear_bias: Tensor, keep: Tensor, p: float, h: Tensor, weight: Tensor, bias: Tensor
) -> list[Tensor]:
    dropped = torch.where(keep, (x + linear_bias) / (1 - p), 0)
    return [functional.layer_norm(dropped + h, WIDTH, weight, bias, EPS)]


def ada_ln(h: Tensor, gate: Tensor, x: Tensor, scale: Tensor, shift: Tensor) -> list[Tensor]:
    total = torch.addcmul(h, gate, x)
    return [total, torch.addcmul(shift, functional.layer_norm(total, h.shape[-1:], eps=EPS), 1 + scale)]


def flux_rope(q: Tensor, weight: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    n = functional.rms_norm(q, (128,), weight, EPS)
    times_i = torch.view_as_real(torch.view_as_complex(n.unflatten(2, (64, 2))) * 1j).flatten(2)
    return [n * cos + times_i * sin]


def unet(x: Tensor, conv_bias: Tensor, time: Tensor, weight: Tensor, bias: Tensor) -> list[Tensor]:
    return [functional.silu(functional.group_norm(x + conv_bias.view(PLANES) + time, 32, weight, bias, EPS))]


def vae(skip: Tensor, x: Tensor, conv_bias: Tensor, weight: Tensor, bias: Tensor) -> list[Tensor]:
    total = skip + x + conv_bias.view(PLANES)
    return [total, functional.silu(functional.group_norm(total, 32, weight, bias, EPS))]


def wan(x: Tensor, gamma: Tensor) -> list[Tensor]:
    return [functional.silu(functional.normalize(x, dim=1) * x.shape[1] ** 0.5 * gamma)]


def convnext(x: Tensor, weight: Tensor, bias: Tensor) -> list[Tensor]:
    norm = hugging_face("convnext").ConvNextLayerNorm(CHANNELS, eps=EPS, data_format="channels_first")
    return [run(norm, x, weight=weight.flatten(), bias=bias.flatten())]


def resnet(x: Tensor, weight: Tensor, bias: Tensor, skip: Tensor) -> list[Tensor]:
    normalized = functional.batch_norm(x, None, None, weight.flatten(), bias.flatten(), training=True, eps=EPS)
    variance, mean = torch.var_mean(x, (0, 2, 3), correction=0, keepdim=True)
    return [functional.relu(normalized + skip), mean, variance]


@dataclass
class Model:
    reference: Callable[..., list[Tensor]]
    # Those of the float inputs, in the order of the reference's parameters.
    shapes: list[tuple[int, ...]]
    sets: dict[str, Any] = field(default_factory=dict)
    # Whether the formula has all of the reference's casts, so that nearly all results have the same bits.
    rounds_alike: bool = False


MODELS = {
    "Llama": Model(llama, [ROWS, ROWS, WIDTH], rounds_alike=True),
    "Gemma 2 and 3": Model(gemma, [ROWS, ROWS, WIDTH, WIDTH], rounds_alike=True),
    "Qwen3: QK-norm and RoPE": Model(qwen, [HEADS, (128,), ANGLES, ANGLES]),
    "Mamba 2": Model(mamba, [ROWS, ROWS, WIDTH], rounds_alike=True),
    "DeepSeek-V3: fp8 in blocks": Model(quantized(128, lambda scales: scales), [ROWS, WIDTH], rounds_alike=True),
    "MXFP8": Model(quantized(32, lambda scales: scales.log2().ceil().exp2()), [ROWS, WIDTH], rounds_alike=True),
    "BERT": Model(bert, [ROWS, WIDTH, ROWS, WIDTH, WIDTH]),
    "DiT and Flux: adaLN": Model(ada_ln, [TOKENS, SAMPLES, TOKENS, SAMPLES, SAMPLES]),
    "Flux: QK-norm and RoPE": Model(flux_rope, [HEADS, (128,), ANGLES, ANGLES]),
    "U-Net": Model(unet, [IMAGE, CHANNELS, (2, *PLANES), CHANNELS, CHANNELS], {"groups": 32}),
    "VAE": Model(vae, [IMAGE, IMAGE, CHANNELS, CHANNELS, CHANNELS], {"groups": 32}),
    "Wan's video VAE": Model(wan, [(2, 64, 3, 5, 7), (*PLANES, 1)], {"axes": [1]}),
    "ConvNeXt": Model(convnext, [IMAGE, PLANES, PLANES], {"axes": [1]}),
    "ResNet: BatchNorm and ReLU": Model(resnet, [IMAGE, PLANES, PLANES, IMAGE], {"axes": [0, 2, 3]}),
}


def relative_error(got: Tensor, wanted: Tensor) -> float:
    assert got.shape == wanted.shape
    return ((got.double() - wanted.double()).norm() / wanted.double().norm()).item()


def test_every_formula_has_a_reference() -> None:
    assert list(FORMULAS) == list(MODELS)
    assert PAGE.count("```text") == len(MODELS)


@pytest.mark.parametrize("name", MODELS)
def test_results_and_gradients(name: str) -> None:
    model = MODELS[name]
    others = {"keep": torch.rand(ROWS) > 0.25, "p": 0.25} if name == "BERT" else {}
    names = [it for it in inspect.signature(model.reference).parameters if it not in others]
    # A mean that is far from 0 tells `norm` from `rms`.
    ours = {
        it: (torch.randn(shape) + 1).bfloat16().requires_grad_() for it, shape in zip(names, model.shapes, strict=True)
    }
    exact = {it: tensor.detach().double().requires_grad_() for it, tensor in ours.items()}

    outputs = list(mvn.evaluate(FORMULAS[name], ours | others, eps=EPS, **model.sets).values())
    wanted = model.reference(**exact, **others)
    if model.rounds_alike:
        for got, rounded in zip(outputs, model.reference(**ours, **others), strict=True):
            assert got.dtype == rounded.dtype
            assert torch.isclose(got.float(), rounded.float(), rtol=1e-6, atol=0).float().mean() > 0.99
    if outputs[-1].dtype == torch.float8_e4m3fn:
        return

    seeds = [torch.randn_like(output) for output in outputs]
    gradients = torch.autograd.grad(outputs, list(ours.values()), seeds)
    wanted_gradients = torch.autograd.grad(wanted, list(exact.values()), [seed.double() for seed in seeds])
    for got, right in zip([*outputs, *gradients], [*wanted, *wanted_gradients], strict=True):
        assert relative_error(got, right) < torch.finfo(torch.bfloat16).eps
