"""Nine models from transformers, diffusers, timm and torchvision, with random weights and their inputs.

Each library is imported only by the models that need it.
"""

# mypy: allow-subclassing-any

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

# A model, and the arguments of its `forward`, which returns one tensor.
Built = tuple[nn.Module, tuple[Tensor, ...]]


@dataclass(frozen=True)
class Architecture:
    """`build(True)` gives a tiny one."""

    name: str
    build: Callable[[bool], Built]
    target: float  # Inductor's time over the backend's, in a CUDA graph on an H100
    trains: bool = False
    autocasts: bool = False


class Called(nn.Module):
    """A model with a function that calls it."""

    def __init__(self, model: nn.Module, call: Callable[..., Tensor]) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *arguments: Tensor) -> Tensor:
        return self.call(self.model, *arguments)


def images(*shape: int) -> Tensor:
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


def vae(small: bool, layers: int, batch: int, side: int) -> Built:
    from diffusers.models.autoencoders.vae import Decoder

    widths = (64, 64) if small else (128, 256, 512, 512)
    blocks = ("UpDecoderBlock2D",) * len(widths)
    model = Decoder(4, 3, up_block_types=blocks, block_out_channels=widths, layers_per_block=1 if small else layers)
    return model.to(memory_format=torch.channels_last), (images(2, 4, 4, 4) if small else images(batch, 4, side, side),)


def unet(small: bool) -> Built:
    from diffusers import UNet2DConditionModel

    widths, side, context = ((64, 64), 8, 32) if small else ((320, 640, 1280), 128, 2048)
    attending = len(widths) - 1
    model = UNet2DConditionModel(
        down_block_types=("DownBlock2D", *["CrossAttnDownBlock2D"] * attending),
        up_block_types=(*["CrossAttnUpBlock2D"] * attending, "UpBlock2D"),
        block_out_channels=widths,
        layers_per_block=1,
        attention_head_dim=tuple(width // 64 for width in widths),
        cross_attention_dim=context,
        use_linear_projection=True,
    )
    called = Called(model, lambda model, *arguments: model(*arguments, return_dict=False)[0])
    arguments = images(2, 4, side, side), torch.randint(1000, (2,)), torch.randn(2, 77, context)
    return called.to(memory_format=torch.channels_last), arguments


def wan(small: bool) -> Built:
    from diffusers.models.autoencoders.autoencoder_kl_wan import WanDecoder3d

    if small:
        return WanDecoder3d(8, 4, [1, 2], 1, temperal_upsample=[False]), (torch.randn(1, 4, 2, 4, 4),)
    return WanDecoder3d(96, 16, num_res_blocks=1), (torch.randn(1, 16, 4, 30, 52),)


def convnext(small: bool) -> Built:
    from torchvision.models import convnext

    blocks = [convnext.CNBlockConfig(16, 32, 1), convnext.CNBlockConfig(32, None, 1)]
    model = convnext.ConvNeXt(blocks, layer_scale=1.0) if small else convnext.convnext_tiny(layer_scale=1.0)
    return model.to(memory_format=torch.channels_last), (images(2, 3, 32, 32) if small else images(128, 3, 224, 224),)


def vit(small: bool) -> Built:
    from timm.models.vision_transformer import VisionTransformer

    if small:
        return VisionTransformer(32, embed_dim=32, depth=2, num_heads=2), (torch.randn(2, 3, 32, 32),)
    return VisionTransformer(depth=4), (torch.randn(128, 3, 224, 224),)


def flux(small: bool) -> Built:
    from diffusers import FluxTransformer2DModel

    heads, patches, words = (1, 6, 2) if small else (24, 4096, 512)
    model = FluxTransformer2DModel(num_layers=1, num_single_layers=2, num_attention_heads=heads)
    contents = torch.randn(1, patches, 64), torch.randn(1, words, 4096), torch.randn(1, 768), torch.rand(1)
    places = torch.randint(64, (patches, 3)), torch.zeros(words, 3, dtype=torch.int64)
    return Called(model, lambda model, *arguments: model(*arguments, return_dict=False)[0]), (*contents, *places)


def language_model(kind: str, small: bool, hidden: int) -> nn.Module:
    import transformers

    sizes = {"hidden_size": 4096, "intermediate_size": hidden, "num_attention_heads": 32, "num_key_value_heads": 8}
    tiny = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    layers, head, vocabulary = (2, 16, 64) if small else (4, 128, 32000)
    config = getattr(transformers, f"{kind}Config")(
        **(tiny if small else sizes), num_hidden_layers=layers, head_dim=head, vocab_size=vocabulary
    )
    return getattr(transformers, f"{kind}ForCausalLM")(config)


def qwen3(small: bool) -> Built:
    def prefill(model: nn.Module, tokens: Tensor) -> Tensor:
        return model(tokens, use_cache=False, logits_to_keep=1).logits

    return Called(language_model("Qwen3", small, 12288), prefill), (torch.randint(64, (2, 5 if small else 2048)),)


class FullCache:
    """Each new token takes the last place, so that a step can be replayed."""

    def __init__(self, layers: tuple[Tensor, ...]) -> None:
        self.layers = layers

    def get_seq_length(self, layer: int = 0) -> int:
        return int(self.layers[2 * layer].shape[2]) - 1

    def update(self, key: Tensor, value: Tensor, layer: int, *_: object, **__: object) -> tuple[Tensor, Tensor]:
        keys, values = self.layers[2 * layer], self.layers[2 * layer + 1]
        keys[:, :, -1:], values[:, :, -1:] = key, value
        return keys, values


def llama(small: bool) -> Built:
    def decode(model: nn.Module, tokens: Tensor, mask: Tensor, places: Tensor, *cache: Tensor) -> Tensor:
        return model(tokens, mask, places, FullCache(cache)).logits

    model, length = language_model("Llama", small, 14336), 4 if small else 512
    config = model.config
    shape = 8, config.num_key_value_heads, length, config.head_dim
    cache = [torch.randn(shape) for _ in range(2 * config.num_hidden_layers)]
    step = torch.randint(64, (8, 1)), torch.ones(8, 1, 1, length, dtype=torch.bool), torch.full((8, 1), length - 1)
    return Called(model, decode), (*step, *cache)


ARCHITECTURES = [
    Architecture("vae", lambda small: vae(small, 2, 2, 64), 1.58),
    Architecture("vae-train", lambda small: vae(small, 1, 4, 32), 1.75, trains=True),
    Architecture("unet", unet, 1.13),
    Architecture("wan", wan, 1.00),
    Architecture("convnext", convnext, 1.01),
    Architecture("vit-train", vit, 1.01, trains=True, autocasts=True),
    Architecture("flux", flux, 1.01),
    Architecture("qwen3", qwen3, 1.01),
    Architecture("llama-decode", llama, 1.00),
]


def made(architecture: Architecture, small: bool, device: str, dtype: torch.dtype = torch.bfloat16) -> Built:
    """Under autocast, the weights and the inputs stay in f32."""
    torch.manual_seed(0)
    with torch.device(device):
        model, arguments = architecture.build(small)
    dtype = torch.float32 if architecture.autocasts else dtype
    model = nn.Module.to(model, dtype).train(architecture.trains).requires_grad_(architecture.trains)
    return model, tuple(tensor.to(dtype) if tensor.is_floating_point() else tensor for tensor in arguments)


def step(architecture: Architecture, model: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """The result and, in training, the weights' gradients."""
    # A CUDA graph cannot hold autocast's cache.
    autocast = torch.autocast(arguments[0].device.type, torch.bfloat16, architecture.autocasts, cache_enabled=False)
    with torch.set_grad_enabled(architecture.trains):
        with autocast:
            result = model(*arguments)
        if not architecture.trains:
            return (result,)
        return result.detach(), *torch.autograd.grad(result, list(model.parameters()), result.detach())
