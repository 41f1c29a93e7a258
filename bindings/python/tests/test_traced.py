"""A swapped module whose `forward` is its own computes what that would, whatever changes."""

import copy
import gc
import random
import weakref
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import pytest
import torch
from dispatched import pytorch_normalizes
from exact import assert_near, assert_same_function, leaf
from tiny_models import perturbed
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from mvnorm.torch import _plain, patch
from mvnorm.torch._eager import calls, capture, plans

SETTINGS = {"gain": 1.0}


class Gated(nn.Module):
    """Its name does not say that it is a norm."""

    offset = 0.0

    def __init__(self) -> None:
        super().__init__()
        self.weight, self.eps, self.act = nn.Parameter(torch.randn(8)), 0.1, nn.SiLU()

    def forward(self, x: Tensor, gate: Tensor | None = None) -> Tensor:
        y = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps) * (self.weight + self.offset)
        y = self.act(y * SETTINGS["gain"]) * (1 if self.training else 2) * (3 if x.shape[0] > 100 else 1)
        return y if gate is None else y * gate.sigmoid()


class Rows(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        return functional.layer_norm(x.float(), self.normalized_shape, self.weight, self.bias, self.eps).to(x.dtype)


class Channels(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class Length(nn.Module):
    """As in Wan's VAE."""

    def __init__(self) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(8, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        return functional.normalize(x, dim=1) * 8**0.5 * self.gamma


class Groups(nn.GroupNorm):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x).relu_()


def pair(original: nn.Module) -> tuple[nn.Module, nn.Module]:
    patched = copy.deepcopy(original)
    assert patch(patched).swapped
    return patched, original


@pytest.fixture
def traces() -> Iterator[mock.Mock]:
    with mock.patch.object(capture, "capture", wraps=capture.capture) as counted:
        yield counted


CHANGES: dict[str, Callable[[Any, pytest.MonkeyPatch], object]] = {
    "eps": lambda norm, _: setattr(norm, "eps", 3.0),
    "mode": lambda norm, _: norm.eval(),
    "weight": lambda norm, _: setattr(norm, "weight", nn.Parameter(torch.arange(8.0))),
    "weight's shape": lambda norm, _: setattr(norm.weight, "data", torch.arange(24.0).view(3, 8)),
    "weight's type": lambda norm, _: norm.double(),
    "child": lambda norm, _: setattr(norm, "act", nn.Tanh()),
    "child's hook": lambda norm, _: norm.act.register_forward_hook(lambda *call: -call[-1]),
    "class attribute": lambda _, change: change.setattr(Gated, "offset", 1.0),
    "global": lambda _, change: change.setitem(SETTINGS, "gain", 2.0),
    "code": lambda _, change: change.setattr(Gated, "forward", lambda self, x: x * self.weight),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_later_change_shows(change: Callable[..., object], monkeypatch: pytest.MonkeyPatch) -> None:
    (patched, original), x = pair(Gated()), leaf(2, 3, 8, device="cpu")
    before = patched(x)
    assert not pytorch_normalizes(patched, x)
    change(patched, monkeypatch)
    change(original, monkeypatch)
    after, wanted = patched(x), original(x)
    assert after.dtype == wanted.dtype
    assert_near(after, wanted, 1e-5)
    assert after.dtype != before.dtype or not torch.allclose(after, before)


def test_a_new_size_is_traced_only_if_the_code_asks(traces: mock.Mock, device: str) -> None:
    patched, original = pair(Gated().to(device))

    def check(*batch: int) -> None:
        x, gate = leaf(*batch, 8, device=device), leaf(*batch, 8, device=device)
        assert_same_function(lambda: patched(x, gate=gate).add_(1), lambda: original(x, gate=gate) + 1, [x, gate])
        assert patched(x, gate=gate).grad_fn.name() == "MvnormFormulaBackward"

    check(4, 4)
    traces.reset_mock()
    for batch in (2, 9), (8, 8), (100, 3):
        check(*batch)
    patched, original = pair(Gated().to(device))
    check(5, 6)
    assert traces.call_count == 0
    check(101, 3)
    assert traces.call_count == 1


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize(
    "make", [lambda: Channels(8), Length, lambda: Groups(2, 8)], ids=["channels", "length", "groups"]
)
def test_images(make: Callable[[], nn.Module], layout: torch.memory_format, traces: mock.Mock, device: str) -> None:
    patched, original = pair(perturbed(make()).to(device))
    for shape in (2, 8, 3, 3), (3, 8, 6, 2):
        traces.reset_mock()
        x = torch.randn(shape, device=device).contiguous(memory_format=layout).requires_grad_()
        assert_same_function(lambda x=x: patched(x), lambda x=x: original(x), [x])
        assert patched(x).stride() == original(x).stride()
        assert not pytorch_normalizes(patched, x)
    assert traces.call_count == 0


@pytest.mark.parametrize("shape", [(2, 3, 8), (2, 1, 8)], ids=str)
@pytest.mark.parametrize("make", [lambda: Rows(8), Gated], ids=["rows", "gated"])
def test_a_second_call_is_only_a_replay(make: Callable[[], nn.Module], shape: tuple[int, ...], device: str) -> None:
    (patched, original), x = pair(perturbed(make()).to(device)), leaf(*shape, device=device)
    assert patched(x).grad_fn.name().startswith("Mvnorm")
    with mock.patch.object(_plain, "forward", None), mock.patch.object(calls, "directly", None):
        assert_same_function(lambda: patched(x), lambda: original(x), [x])


def test_modes_and_transforms() -> None:
    (patched, original), x = pair(Gated()), leaf(3, 8, device="cpu")
    # First, so that the trace happens under its hooks.
    assert_same_function(lambda: checkpoint(patched, x, use_reentrant=False), lambda: original(x), [x])
    for mode in torch.inference_mode(), torch.device("cpu"):
        with mode:
            assert_near(patched(x + 1), original(x + 1))
    with torch.device("cpu"):
        assert pair(Gated())[0](x).grad_fn.name() == "MvnormFormulaBackward"
    with torch.inference_mode():
        assert not pytorch_normalizes(patched, x + 1)
    assert_near(torch.func.jacfwd(patched)(x), torch.func.jacfwd(original)(x))


class Effects(Rows):
    effect: Callable[[Any, Tensor], float] = staticmethod(lambda *_: 1.0)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) * self.effect(self, x)


def count(norm: Any, _: Tensor) -> float:
    norm.calls += 1
    return norm.calls


EFFECTS = {
    "a count": count,
    "a value": lambda _, x: 2.0 if x.sum() > 0 else 3.0,
    "the compiler": lambda *_: 2.0 if torch.compiler.is_compiling() else 3.0,
    "chance": lambda *_: random.random(),
}


@pytest.mark.parametrize("effect", EFFECTS.values(), ids=EFFECTS)
def test_what_a_trace_cannot_see(effect: Callable[[Any, Tensor], float], traces: mock.Mock) -> None:
    def results(norm: Any) -> Tensor:
        random.seed(0)
        norm.effect, norm.calls = effect, 0
        return torch.stack([norm(sign * torch.arange(24.0).view(3, 8)) for sign in (1, -1, 1)])

    patched, original = pair(Effects(8))
    traces.reset_mock()
    assert_near(results(patched), results(original))
    assert (patched.calls, traces.call_count) == (original.calls, 1)


class NeedsItsGate(Gated):
    def forward(self, x: Tensor, gate: Any = None) -> Tensor:
        return super().forward(x, gate.float())


def test_only_what_may_be_a_norm_is_tried(traces: mock.Mock) -> None:
    patch(nn.Sequential(nn.Linear(8, 8), nn.Conv2d(8, 8, 1), nn.Embedding(8, 8), nn.GELU(), nn.LayerNorm(8)))
    assert traces.call_count == 0
    assert patch(NeedsItsGate()).swapped


def test_a_trial_has_no_effect_and_gives_the_reason() -> None:
    norm = Effects(8)
    norm.effect, norm.calls = count, 0
    assert "cannot be traced" in patch(norm).left[""]
    assert norm.calls == 0


def test_a_module_that_keeps_changing_stops_being_traced(traces: mock.Mock, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(plans, "MAX_PLANS", 2)
    (patched, original), x = pair(Rows(8)), torch.randn(3, 8)
    traces.reset_mock()
    for step in range(1, 5):
        patched.eps = original.eps = step / 4
        assert_near(patched(x), original(x))
    assert traces.call_count == 2


def test_a_mistake_raises_the_modules_own_error() -> None:
    patched, _ = pair(Rows(8))
    with pytest.raises(RuntimeError, match="normalized_shape"):
        patched(torch.randn(3, 5))
    assert not pytorch_normalizes(patched, torch.randn(3, 8))


def test_plans_keep_no_module_or_tensor_alive() -> None:
    (patched, _), x = pair(Channels(6)), torch.randn(1, 6, 2, 2)
    patched(x)
    references = [weakref.ref(it) for it in (patched, patched.weight, x.untyped_storage())]
    del patched, x
    gc.collect()
    assert [reference() for reference in references] == [None] * 3
