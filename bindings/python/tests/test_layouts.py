"""Results lie in memory as PyTorch's do, so that a `view` which worked before `patch` still works."""

import copy
import itertools
import pickle
from collections.abc import Callable, Iterator
from unittest import mock

import pytest
import torch
from dispatched import pytorch_normalizes
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import mvnorm.torch as ours


def views(shape: tuple[int, ...], device: str) -> Iterator[Tensor]:
    """Every order of the axes in memory: dense, and with gaps along each axis. Then each axis broadcast."""
    axes = range(len(shape))
    for order in itertools.permutations(axes):
        yield torch.empty_permuted(shape, order, device=device).normal_()
        for axis in axes:
            doubled = [2 * size if other == axis else size for other, size in enumerate(shape)]
            yield torch.empty_permuted(doubled, order, device=device).normal_()[
                (slice(None),) * axis + (slice(0, None, 2),)
            ]
    for axis in axes[:-1]:
        yield torch.randn(shape, device=device).narrow(axis, 0, 1).expand(shape)


def steps(tensor: Tensor) -> list[int]:
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def assert_laid_out_alike(
    theirs: nn.Module, shape: tuple[int, ...], device: str, every: int = 1, **options: bool
) -> None:
    patched = copy.deepcopy(theirs.to(device))
    assert ours.patch(patched, **options).swapped
    patched = pickle.loads(pickle.dumps(patched))
    for x in itertools.islice(views(shape, device), 0, None, every):
        y, wanted = patched(x), theirs(x)
        assert steps(y) == steps(wanted), x.stride()
        assert_close(y, wanted, rtol=1e-4, atol=1e-4)
    assert not pytorch_normalizes(patched, x)


@pytest.mark.parametrize("shape", [(2, 4, 6), (2, 4, 3, 6), (1, 4, 3, 6), (2, 1, 3, 6), (2, 4, 3, 2, 6)], ids=str)
@pytest.mark.parametrize("kind", [nn.LayerNorm, nn.RMSNorm])
def test_norms_over_the_last_axis(kind: type[nn.Module], shape: tuple[int, ...], device: str) -> None:
    assert_laid_out_alike(kind(6), shape, device)


@pytest.mark.parametrize(
    ("kind", "shape", "every"), [(LlamaRMSNorm, (2, 4, 6), 5), (GemmaRMSNorm, (2, 1, 3, 6), 24)], ids=["Llama", "Gemma"]
)
def test_traced_norms(kind: type[nn.Module], shape: tuple[int, ...], every: int, device: str) -> None:
    """Only some of the layouts, since each takes a trace."""
    assert_laid_out_alike(kind(6), shape, device, every)


@pytest.mark.parametrize("shape", [(2, 4, 3, 6), (1, 4, 3, 6), (2, 4, 1, 6)], ids=str)
@pytest.mark.parametrize("make", [lambda: nn.GroupNorm(2, 4), lambda: nn.InstanceNorm2d(4)], ids=["group", "instance"])
def test_exact_layouts(make: Callable[[], nn.Module], shape: tuple[int, ...], device: str) -> None:
    assert_laid_out_alike(make(), shape, device, exact_layouts=True)


def test_group_norm_is_laid_out_as_this_version_does_on_a_gpu() -> None:
    with FakeTensorMode():
        x = torch.empty(2, 4, 3, 6, device="cuda", memory_format=torch.channels_last)
    norm = nn.GroupNorm(2, 4, affine=False)
    wanted = "contiguous" if norm(x).is_contiguous() else "suggested"
    ours.patch(norm, exact_layouts=True)
    # PyTorch's build for the CPU cannot copy a GPU's tensor, even a fake one.
    with mock.patch.multiple("mvnorm.torch._modules", replayed=(replayed := mock.Mock()), is_plain=lambda _: True):
        norm(x)
    assert replayed.call_args.args[-1] == wanted


def test_only_true_channels_last_is_kept(device: str) -> None:
    image = torch.randn(2, 5, 6, 4, device=device)
    kept = [image.permute(0, 3, 1, 2), image[:, ::2].permute(0, 3, 1, 2), image[0].permute(2, 0, 1).unsqueeze(0)]
    for norm in ours.GroupNorm(2, 4, device=device), ours.InstanceNorm2d(4), ours.normalize:
        assert all(norm(x).is_contiguous(memory_format=torch.channels_last) for x in kept)
        assert norm(image.transpose(1, 3)).is_contiguous()


@pytest.mark.parametrize("kind", [nn.LayerNorm, nn.RMSNorm, LlamaRMSNorm])
def test_a_compiler_plans_for_the_same_layout(kind: type[nn.Module], device: str) -> None:
    norm, x = kind(6).to(device), torch.randn(2, 6, 6, 6, device=device)
    ours.patch(norm)
    for view in x.transpose(1, 3), x.permute(0, 3, 1, 2), x.transpose(1, 2):
        torch.compiler.reset()
        planned = torch.compile(lambda x: norm(x).stride(), fullgraph=True, dynamic=True, backend="aot_eager")
        assert planned(view) == norm(view).stride()
