"""Much-used architectures at tiny sizes, with random weights, and the classes of their norms."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Architecture:
    library: str
    build: Callable[[Any], nn.Module]
    """From the imported library."""
    run: Callable[[Any], Tensor]
    """Draws the inputs."""
    norms: str


TEXT = {
    "vocab_size": 50, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2,
    "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}


def hugging_face(kind: str, norms: str, inputs: Callable[[], dict[str, Tensor]], **config: Any) -> Architecture:
    def build(transformers: Any) -> nn.Module:
        return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **config))

    return Architecture("transformers", build, lambda model: model(**inputs()).last_hidden_state, norms)


def tokens() -> Tensor:
    return torch.randint(3, 50, (2, 7))


def pixels() -> dict[str, Tensor]:
    return {"pixel_values": torch.randn(2, 3, 32, 32)}


def language(kind: str, norms: str, **config: Any) -> Architecture:
    return hugging_face(kind, norms, lambda: {"input_ids": tokens()}, **TEXT | config)


def diffusion(kind: str, norms: str, run: Callable[[Any], Any], **config: Any) -> Architecture:
    return Architecture("diffusers", lambda it: getattr(it, kind)(**config), lambda model: run(model).sample, norms)


def classify(model: nn.Module) -> Tensor:
    return model(torch.randn(4, 3, 32, 32))


def timm(kind: str, norms: str, **config: Any) -> Architecture:
    return Architecture("timm", lambda it: it.create_model(kind, num_classes=5, **config), classify, norms)


def torchvision(norms: str, build: Callable[[Any], nn.Module]) -> Architecture:
    return Architecture("torchvision", lambda it: build(it.models), classify, norms)


def steps() -> Tensor:
    return torch.tensor([3, 500])


ARCHITECTURES = {
    "BERT": language("bert", "LayerNorm"),
    "GPT-2": language("gpt2", "LayerNorm"),
    "Llama": language("llama", "LlamaRMSNorm"),
    "Mistral": language("mistral", "MistralRMSNorm"),
    "Qwen3": language("qwen3", "Qwen3RMSNorm"),
    "Phi-3": language("phi3", "Phi3RMSNorm"),
    "Gemma 3": language("gemma3_text", "Gemma3RMSNorm"),
    "OLMo 2": language("olmo2", "Olmo2RMSNorm"),
    "gpt-oss": language("gpt_oss", "GptOssRMSNorm", num_local_experts=2, num_experts_per_tok=2),
    "Command R": language("cohere", "CohereLayerNorm", use_qk_norm=True),
    "Mamba 2": language(
        "mamba2", "Mamba2RMSNorm Mamba2RMSNormGated", num_heads=4, n_groups=2, state_size=4, chunk_size=8
    ),
    "Qwen3-Next": language(
        "qwen3_next", "Qwen3NextRMSNorm Qwen3NextRMSNormGated", num_hidden_layers=2, num_experts=2, **EXPERTS,
        layer_types=["linear_attention", "full_attention"], shared_expert_intermediate_size=16,
        linear_key_head_dim=8, linear_value_head_dim=8, linear_num_key_heads=2, linear_num_value_heads=2,
    ),
    "T5": hugging_face(
        "t5", "T5LayerNorm", lambda: {"input_ids": tokens(), "decoder_input_ids": tokens()},
        vocab_size=50, d_model=32, d_kv=8, d_ff=48, num_layers=1, num_heads=2,
    ),
    "Whisper": hugging_face(
        "whisper", "LayerNorm", lambda: {"input_features": torch.randn(2, 8, 12), "decoder_input_ids": tokens()},
        vocab_size=50, d_model=32, num_mel_bins=8, max_source_positions=6, pad_token_id=0, encoder_layers=1,
        decoder_layers=1, encoder_attention_heads=2, decoder_attention_heads=2, encoder_ffn_dim=8, decoder_ffn_dim=8,
    ),
    "wav2vec 2.0": hugging_face(
        "wav2vec2", "GroupNorm LayerNorm", lambda: {"input_values": torch.randn(2, 100)}, **TEXT, mask_time_prob=0.0,
        conv_dim=(8, 8), conv_stride=(4, 2), conv_kernel=(8, 3), num_conv_pos_embeddings=4, layerdrop=0.0,
    ),
    "CLIP": hugging_face("clip_vision_model", "LayerNorm", pixels, **TEXT, image_size=32, patch_size=16),
    "DINOv2": hugging_face("dinov2", "LayerNorm", pixels, **TEXT, image_size=32, patch_size=16),
    "ConvNeXt": hugging_face(
        "convnext", "ConvNextLayerNorm LayerNorm", pixels, num_stages=2, hidden_sizes=[8, 8], depths=[1, 1]
    ),
    "Stable Diffusion's U-Net": diffusion(
        "UNet2DConditionModel", "GroupNorm LayerNorm",
        lambda model: model(torch.randn(2, 4, 8, 8), steps(), torch.randn(2, 5, 8)),
        block_out_channels=(8,), down_block_types=("CrossAttnDownBlock2D",), up_block_types=("CrossAttnUpBlock2D",),
        layers_per_block=1, norm_num_groups=2, cross_attention_dim=8, attention_head_dim=2,
    ),
    "Stable Diffusion's VAE": diffusion(
        "AutoencoderKL", "GroupNorm", lambda model: model(torch.randn(2, 3, 8, 8)),
        block_out_channels=(8,), norm_num_groups=2,
    ),
    "Stable Diffusion 3": diffusion(
        "SD3Transformer2DModel", "LayerNorm RMSNorm",
        lambda model: model(torch.randn(2, 4, 4, 4), torch.randn(2, 5, 8), torch.randn(2, 8), steps()),
        sample_size=4, in_channels=4, num_layers=2, attention_head_dim=8, num_attention_heads=2, qk_norm="rms_norm",
        joint_attention_dim=8, caption_projection_dim=16, pooled_projection_dim=8, pos_embed_max_size=4,
    ),
    "FLUX": diffusion(
        "FluxTransformer2DModel", "LayerNorm RMSNorm",
        lambda model: model(
            torch.randn(2, 6, 4), torch.randn(2, 5, 8), torch.randn(2, 8), steps() / 1000, torch.randn(6, 3),
            torch.randn(5, 3),
        ),
        in_channels=4, num_layers=1, num_single_layers=1, attention_head_dim=8, num_attention_heads=2,
        joint_attention_dim=8, pooled_projection_dim=8, axes_dims_rope=(2, 2, 4),
    ),
    "Wan": diffusion(
        "WanTransformer3DModel", "FP32LayerNorm RMSNorm",
        lambda model: model(torch.randn(2, 4, 2, 4, 4), steps(), torch.randn(2, 5, 8)),
        num_attention_heads=2, attention_head_dim=12, in_channels=4, out_channels=4, text_dim=8, freq_dim=8,
        ffn_dim=8, num_layers=1, rope_max_seq_len=8,
    ),
    "Wan's VAE": diffusion(
        "AutoencoderKLWan", "WanRMS_norm", lambda model: model.decode(torch.randn(1, 4, 1, 4, 4)),
        base_dim=8, z_dim=4, dim_mult=[1], num_res_blocks=1, temperal_downsample=[],
    ),
    "timm's ViT": timm("vit_tiny_patch16_224", "LayerNorm", img_size=32, embed_dim=24, depth=1),
    "timm's ConvNeXt": timm("convnext_tiny", "LayerNorm LayerNorm2d", depths=(1, 1, 1, 1), dims=(8, 8, 8, 8)),
    "timm's Swin": timm(
        "swin_tiny_patch4_window7_224", "LayerNorm", img_size=32, embed_dim=12, depths=(1, 1), num_heads=(2, 2)
    ),
    "timm's BiT": timm("resnetv2_50d_gn", "GroupNormAct", layers=(1,), channels=(256,)),
    "timm's EfficientNet": timm("test_efficientnet", "BatchNormAct2d"),
    "torchvision's ResNet": torchvision(
        "BatchNorm2d", lambda models: nn.Sequential(*list(models.resnet18().children())[:6])
    ),
    "torchvision's ViT": torchvision("LayerNorm", lambda models: models.VisionTransformer(32, 16, 1, 2, 16, 16)),
    "torchvision's ConvNeXt": torchvision(
        "LayerNorm LayerNorm2d",
        lambda models: models.ConvNeXt([models.convnext.CNBlockConfig(8, out, 1) for out in (8, None)]),
    ),
}  # fmt: skip


def perturbed(module: nn.Module) -> nn.Module:
    """Fresh weights are ones or zeros, which hide a wrong formula."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    return module
