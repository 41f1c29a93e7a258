"""A call that is replayed does what the first call of its kind did, and no other call is taken for it."""

import gc
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from unittest import mock

import exact
import pytest
import torch
from exact import assert_near, leaf
from torch import Tensor
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import mvnorm
import mvnorm.torch as ours
from mvnorm import _native
from mvnorm.torch import _formula_steps, _steps

SHAPE = (3, 4, 2, 8)


@pytest.fixture(autouse=True)
def nothing_is_recorded() -> None:
    _native.clear_cache()


@pytest.fixture
def launches() -> Iterator[list[object]]:
    """Those that are not replayed."""
    library = mock.Mock(wraps=_steps.LIBRARY)
    with mock.patch.object(_steps, "LIBRARY", library), mock.patch.object(_formula_steps, "LIBRARY", library):
        yield library.method_calls


def added_and_normalized(x: Tensor, h: Tensor, w: Tensor) -> Any:
    return [*ours.evaluate("sum = x + h; y = rms(sum) * w * gain", {"x": x, "h": h, "w": w, "gain": 2.0}).values()]


# Each takes x, another tensor like it, a weight along the rows, and one along the channels.
CALLS: dict[str, Callable[[Tensor, Tensor, Tensor, Tensor], Any]] = {
    "layer": lambda x, _, w, __: [ours.layer_norm(x, [8], w, w)],
    "two axes": lambda x, *_: [ours.layer_norm(x, x.shape[2:])],
    "strided": lambda x, _, w, __: [ours.rms_norm(x.transpose(0, 1)[::2], (8,), w)],
    "group": lambda x, _, __, c: [ours.group_norm(x.contiguous(memory_format=torch.channels_last), 2, None, c)],
    "instance": lambda x, _, __, c: [ours.instance_norm(x, weight=c)],
    "batch": lambda x, _, __, c: [ours.batch_norm(x, torch.zeros_like(c), torch.ones_like(c), c, training=True)],
    "residual": lambda x, h, w, _: ours.normalize(x, residual=h, scale=w, activation="silu"),
    "formula": lambda x, h, w, _: added_and_normalized(x, h, w),
    "one tensor twice": lambda x, _, w, __: added_and_normalized(x, x, w),
}


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_replay_gives_the_same_bits(call: Any, trains: bool, launches: list[object], device: str) -> None:
    def outcome(seed: int) -> list[Any]:
        torch.manual_seed(seed)
        leaves = [leaf(*shape, device=device) for shape in (SHAPE, SHAPE, (8,), (4,))]
        with torch.set_grad_enabled(trains):
            results = [*call(*leaves)]
        if trains:
            results += torch.autograd.grad(results, leaves, [*map(torch.randn_like, results)], allow_unused=True)
        return [it is not None and (it, it.stride(), it.requires_grad) for it in results]

    outcome(1)
    replayed = outcome(2)
    assert len(launches) == 1 + trains
    _native.clear_cache()
    assert_close(replayed, outcome(2), rtol=0, atol=0)
    assert len(launches) == 2 * (1 + trains)


@pytest.mark.gpu
def test_a_replay_can_be_captured(launches: list[object]) -> None:
    def step(x: Tensor, w: Tensor) -> tuple[Tensor, ...]:
        y = ours.layer_norm(x, (8,), w)
        return y.detach(), *torch.autograd.grad(y, (x, w), x.detach().flip(0))

    def leaves() -> tuple[Tensor, Tensor]:
        return leaf(*SHAPE, device="cuda"), leaf(8, device="cuda")

    step(*leaves())
    (x, w), graph = leaves(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step(x, w)
    assert len(launches) == 2
    _native.clear_cache()
    x.detach().normal_()
    graph.replay()
    assert_close(captured, step(x.detach().requires_grad_(), w.detach().requires_grad_()), rtol=0, atol=0)


def test_the_strides_of_axes_of_one_element_count(device: str) -> None:
    """They decide whether PyTorch takes a tensor for channels_last."""
    memory = torch.randn(8, device=device)
    for strides in [(4, 1, 1, 1), (4, 1, 4, 4)] * 2:
        x = memory.as_strided((2, 4, 1, 1), strides)
        assert ours.normalize(x, axes=1).stride() == torch.empty_like(x).stride()


class Subclass(Tensor):
    pass


TENSOR_CHANGES: dict[str, Callable[[Tensor], Tensor]] = {
    "negated": torch._neg_view,
    "subclass": lambda t: t.as_subclass(Subclass),
    "strides": lambda t: t.repeat_interleave(2, -1)[..., ::2],
    "gradient": Tensor.requires_grad_,
}


@pytest.mark.parametrize("position", [0, 1, 2], ids=["x", "weight", "bias"])
@pytest.mark.parametrize("change", TENSOR_CHANGES.values(), ids=TENSOR_CHANGES)
def test_another_tensor(change: Callable[[Tensor], Tensor], position: int) -> None:
    tensors = [torch.randn(3, 8), torch.randn(8), torch.randn(8)]
    for _ in range(2):
        for changed in None, position:
            x, *parameters = (change(t.clone()) if i == changed else t for i, t in enumerate(tensors))
            y, wanted = (module.layer_norm(x, (8,), *parameters) for module in (ours, functional))
            assert (type(y), y.requires_grad) == (type(wanted), wanted.requires_grad)
            assert_close(y, wanted)


def test_other_arguments() -> None:
    x, w, b = torch.randn(8, 8), torch.randn(8), torch.randn(8)
    calls = [(x, (8,), w, w), (x, (8,), w, b), (x, (8,), w), (x, (8,), None, w), (x, (8,), w, b, 0.5)]
    calls += [(x, (8,)), (x, (8, 8)), (x[:3], (8,)), (x.half(), (8,)), (x.bfloat16(), (8,))]
    for call in calls * 2:
        assert_close(ours.layer_norm(*call), functional.layer_norm(*call))
    for text in ("y = rms(x) * w + b", "y = rms(x) * w - b") * 2:
        for inputs in {"x": x, "w": w, "b": b}, {"x": x, "b": w, "w": b}, {"x": x, "w": 2, "b": 0.5}:
            signed = inputs["b"] if "+" in text else -inputs["b"]
            assert_near(ours.evaluate(text, inputs)["y"], exact.normalize(x, mean=False) * inputs["w"] + signed)


@contextmanager
def gradients_in_inference() -> Iterator[None]:
    with torch.inference_mode(), torch.enable_grad():
        yield


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, gradients_in_inference, lambda: torch.autocast("cuda")]
)
@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
def test_other_modes(mode: Callable[[], AbstractContextManager[Any]], device: str) -> None:
    x = leaf(3, 8, device=device, dtype=torch.bfloat16)
    for context in (nullcontext, mode) * 2:
        with context():
            ys = ours.layer_norm(x, (8,)), functional.layer_norm(x, (8,)), ours.evaluate("y = norm(x)", {"x": x})["y"]
        assert ys[0].dtype == ys[1].dtype
        assert len({(y.requires_grad, y.is_inference()) for y in ys}) == 1


def test_a_default_device_does_not_prevent_it(launches: list[object]) -> None:
    with torch.device("cpu"):
        for x in torch.randn(2, 3, 8):
            assert_near(ours.layer_norm(x, (8,)), exact.normalize(x))
    assert len(launches) == 1


def test_what_pytorch_adds_to_a_launch_is_done_each_time() -> None:
    x, h = leaf(3, 8, device="cpu"), leaf(8, device="cpu")
    for _ in range(2):
        # The gradient of a broadcast residual is summed after the launch, and a second derivative needs a node.
        exact.assert_same_function(
            lambda: ours.normalize(x, residual=h), lambda: exact.normalize(x, residual=h), [x, h]
        )
        for pair in zip(*(exact.derivatives(it.normalize, {"x": x}, 2) for it in (ours, exact)), strict=True):
            assert_near(*pair, 1e-4)


def test_writes_are_checked_and_counted_each_time(launches: list[object], device: str) -> None:
    memory = torch.randn(7, 8, device=device)
    x, y, version = memory[:3], memory[4:], memory._version
    for count in 1, 2:
        assert ours.evaluate("y = norm(x)", {"x": x}, out={"y": y})["y"] is y
        assert (y._version, len(launches)) == (version + count, 1)
    assert_near(y, exact.normalize(x))
    with pytest.raises(mvnorm.Error, match="overlaps"):
        ours.evaluate("y = norm(x)", {"x": x}, out={"y": memory[1:4]})


def test_hooks_get_all_that_is_saved(device: str) -> None:
    x, weight, sizes = leaf(3, 8, device=device), leaf(8, device=device), []

    def pack(tensor: Tensor) -> Tensor:
        sizes.append(tensor.numel())
        ours.normalize(tensor.detach())
        return tensor.cpu()

    def gradients(y: Tensor) -> tuple[Tensor, ...]:
        return torch.autograd.grad(y, (x, weight), x.detach().flip(1))

    for count in 1, 2:
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor.to(device)):
            offloaded = ours.layer_norm(x, (8,), weight)
        assert sizes == [24, 8, 6] * count
        for y in offloaded, checkpoint(ours.layer_norm, x, (8,), weight, use_reentrant=False):
            assert_close(gradients(y), gradients(ours.layer_norm(x, (8,), weight)), rtol=0, atol=0)


def test_a_recording_keeps_no_tensor_alive() -> None:
    x, weight = leaf(3, 8, device="cpu"), leaf(8, device="cpu")
    results = [ours.layer_norm(x, (8,), weight), *added_and_normalized(x, x, weight)]
    gradients = torch.autograd.grad(results, [x, weight], results)
    references = [weakref.ref(tensor) for tensor in (x, weight, *results, *gradients)]
    del x, weight, results, gradients
    gc.collect()
    assert not any(reference() is not None for reference in references)


def test_an_option_that_is_a_tensor_is_read_at_each_call(device: str) -> None:
    x = torch.randn(SHAPE, device=device)
    for groups, eps, axes in zip(
        torch.tensor([2, 4]), torch.tensor([0.25, 1.0]), torch.tensor([[1, 2], [2, 3]]), strict=True
    ):
        assert_close(ours.group_norm(x, groups), functional.group_norm(x, int(groups)))
        assert_close(ours.layer_norm(x, (8,), eps=eps), functional.layer_norm(x, (8,), eps=float(eps)))
        assert_close(*(ours.evaluate("y = rms(x)", {"x": x}, axes=each)["y"] for each in (axes, axes.tolist())))
