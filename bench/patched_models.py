#!/usr/bin/env python3
"""Whole models with random weights, before and after `mvnorm.torch.patch`: their time, and their loss in training."""

import argparse
import copy
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

# Unless the package is installed, it is the one that bindings/python/build-in-place.sh leaves in the checkout.
sys.path.append(str(Path(__file__).resolve().parent.parent / "bindings/python/python"))

import mvnorm.torch
from unet import UNet

Row = dict[str, Any]
Run = Callable[[], Tensor]
Loss = Callable[[nn.Module, int], Tensor]

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ROUNDS = 9
DECODED_TOKENS = 8
WINDOW = 20  # steps whose losses are averaged
LOSS_TOLERANCE = 0.02
TENSOR_TOLERANCE = 0.1  # bf16 rounding, compounded over all the layers


def llama(width: int, layers: int, vocabulary: int) -> nn.Module:
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        num_key_value_heads=max(width // 256, 1),
    )
    with DEVICE:
        return transformers.LlamaForCausalLM(config)


def unet(width: int, blocks: int) -> nn.Module:
    with DEVICE:
        model = UNet(width, blocks)
    return model.to(memory_format=torch.channels_last)


def before_and_after(model: nn.Module) -> dict[str, nn.Module]:
    patched = copy.deepcopy(model)
    report = mvnorm.torch.patch(patched)
    if report.left or not report.swapped:
        raise RuntimeError(str(report))
    return {"before": model, "after": patched}


def images(batch: int, side: int) -> Tensor:
    """Smooth latents, so that noise can be told from them."""
    coarse = torch.randn(batch, 4, side // 8, side // 8, device=DEVICE)
    smooth: Tensor = F.interpolate(coarse, scale_factor=8, mode="bilinear")
    return smooth.contiguous(memory_format=torch.channels_last)


def distance(tensor: Tensor, original: Tensor) -> Tensor:
    return (tensor - original).norm() / original.norm()


def milliseconds(run: Run) -> float:
    """By the wall clock, so the host's share counts."""
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    wait()
    start = time.perf_counter()
    run()
    wait()
    return (time.perf_counter() - start) * 1e3


def compare_times(name: str, models: dict[str, nn.Module], bind: Callable[[nn.Module], Run], calls: int = 1) -> Row:
    """After two calls to warm up, the models take turns, so that a drift of the clocks falls on both."""
    runs = {label: bind(model) for label, model in models.items()}
    before, after = ([run() for _ in range(2)][-1].float() for run in runs.values())
    difference = distance(after, before).item()
    rounds = [{label: milliseconds(run) / calls for label, run in runs.items()} for _ in range(ROUNDS)]
    row: Row = {"name": name, "output_difference": difference, "agrees": difference <= TENSOR_TOLERANCE}
    for label in runs:
        times = [times[label] for times in rounds]
        row[f"{label}_ms"] = {"median": statistics.median(times), "least": min(times), "most": max(times)}
    return row


def time_llama(width: int, layers: int, batch: int, length: int) -> Iterator[Row]:
    models = before_and_after(llama(width, layers, 32000).to(torch.bfloat16).eval())
    tokens = torch.randint(32000, (batch, length), device=DEVICE)

    def prefill(model: nn.Module) -> Run:
        return lambda: model(tokens, logits_to_keep=1).logits

    def decode(model: nn.Module) -> Run:
        cache = transformers.DynamicCache(config=model.config)

        def feed(new: Tensor) -> Tensor:
            # By position, since releases of transformers name the cache differently.
            return model(new, None, None, cache, logits_to_keep=1).logits

        feed(tokens[:1, : length // 4])

        def run() -> Tensor:
            steps = [feed(token) for token in tokens[:1, :DECODED_TOKENS].split(1, 1)]
            cache.crop(-DECODED_TOKENS)
            return torch.cat(steps)

        return run

    yield compare_times(f"llama prefill, {batch} x {length} tokens", models, prefill)
    yield compare_times(f"llama decode, a token after {length // 4}", models, decode, DECODED_TOKENS)


def time_unet(width: int, batches: list[int], side: int) -> Iterator[Row]:
    models = before_and_after(unet(width, 2).to(torch.bfloat16).eval())
    for batch in batches:
        inputs = images(batch, side).bfloat16(), torch.rand(batch, device=DEVICE).bfloat16()

        def denoise(model: nn.Module, inputs: tuple[Tensor, Tensor] = inputs) -> Run:
            return lambda: model(*inputs)

        yield compare_times(f"unet, {batch} x 4 x {side} x {side}", models, denoise)


def next_token_loss(model: nn.Module, batch: int) -> Tensor:
    """Each token is its forerunner plus 1 to 4, so the loss can fall to ln 4."""
    vocabulary = model.config.vocab_size
    first = torch.randint(vocabulary, (batch, 1), device=DEVICE)
    tokens = (first + torch.randint(1, 5, (batch, 128), device=DEVICE).cumsum(1)) % vocabulary
    return model(tokens, labels=tokens, use_cache=False).loss


def denoising_loss(model: nn.Module, batch: int) -> Tensor:
    clean, level = images(batch, 32), torch.rand(batch, device=DEVICE)
    noise = torch.randn_like(clean)
    return F.mse_loss(model(torch.lerp(clean, noise, level.view(-1, 1, 1, 1)), level).float(), noise)


def train(model: nn.Module, loss_of: Loss, batch: int, steps: int) -> tuple[Tensor, list[Tensor]]:
    """The loss at each step, and the gradients of the first. The seed gives every model the same batches."""
    torch.manual_seed(1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-4, fused=True)
    # At a constant rate the U-Net's loss spikes late in the run, and any two runs part there.
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    losses = []
    for step in range(steps):
        with torch.autocast("cuda", torch.bfloat16, enabled=torch.cuda.is_available()):
            loss = loss_of(model, batch)
        optimizer.zero_grad()
        loss.backward()
        if step == 0:
            gradients = [parameter.grad.clone() for parameter in model.parameters()]
        optimizer.step()
        schedule.step()
        losses.append(loss.detach())
    return torch.stack(losses), gradients


def nudged(model: nn.Module) -> nn.Module:
    """The control: an unpatched copy with every weight an ulp higher, which shows how far rounding alone leads."""
    control = copy.deepcopy(model)
    for weights in control.state_dict().values():
        weights.nextafter_(torch.full_like(weights, torch.inf))
    return control


def compare_training(name: str, model: nn.Module, loss_of: Loss, batch: int, steps: int) -> Row:
    """Adam hides a gradient's size and the loss hardly feels a norm's own weights, so gradients are compared too."""
    models = before_and_after(model) | {"control": nudged(model)}
    runs = {label: train(each, loss_of, batch, steps) for label, each in models.items()}
    means = {label: losses.view(-1, WINDOW).mean(1) for label, (losses, _) in runs.items()}

    def gaps(label: str) -> dict[str, float]:
        (losses, gradients), (original_losses, original_gradients) = runs[label], runs["before"]
        return {
            "mean_loss": (means[label] / means["before"] - 1).abs().max().item(),
            "step_loss": (losses / original_losses - 1).abs().max().item(),
            "gradient": torch.stack([*map(distance, gradients, original_gradients)]).max().item(),
        }

    after = gaps("after")
    follows = after["mean_loss"] <= LOSS_TOLERANCE and after["gradient"] <= TENSOR_TOLERANCE
    return {
        "name": f"{name}, {steps} training steps",
        "before_loss": means["before"].tolist(),
        "after_loss": means["after"].tolist(),
        "largest_gaps": {"after": after, "control": gaps("control")},
        "agrees": follows and bool(means["after"][-1] < means["after"][0]),
    }


def measure(small: bool) -> Iterator[Row]:
    with torch.no_grad():
        yield from time_llama(64, 1, 1, 32) if small else time_llama(2048, 16, 4, 2048)
        yield from time_unet(32, [1], 8) if small else time_unet(320, [2, 16], 64)
    width, batch, steps = (64, 1, 2 * WINDOW) if small else (512, 32, 200)
    yield compare_training("llama", llama(width, 4, 1024), next_token_loss, batch, steps)
    # With only one channel in a group, the bias before a norm would have no gradient to compare.
    yield compare_training("unet", unet(64, 1), denoising_loss, batch, steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="tiny models, to try the script without a GPU")
    parser.add_argument("--out", type=Path, help="write the results here as JSON")
    args = parser.parse_args()
    if not (args.small or torch.cuda.is_available()):
        parser.error("no GPU was found; --small runs on the CPU")

    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    rows = []
    for row in measure(args.small):
        print(json.dumps(row), flush=True)
        rows.append(row)
    if args.out:
        versions = {"torch": torch.__version__, "transformers": transformers.__version__}
        args.out.write_text(json.dumps({"device": device, **versions, "results": rows}, indent=1) + "\n")
    if wrong := [row["name"] for row in rows if not row["agrees"]]:
        sys.exit(f"the patched model strays from the original: {'; '.join(wrong)}")


if __name__ == "__main__":
    main()
