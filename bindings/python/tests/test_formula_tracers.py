"""Formulas under PyTorch's compilers and tracers."""

import io
from collections.abc import Callable, Iterator
from typing import Any

import exact
import pytest
import torch
from exact import assert_near, assert_same_function, leaf
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import mvnorm
from mvnorm.torch import evaluate

TEXT = "y = rms(x) * w * gain; top = amax(x, 16); level = mean(x)"
needs_jit = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="PyTorch 2.16 has no torch.jit.trace")


@pytest.fixture(autouse=True)
def forget_graphs() -> Iterator[None]:
    yield
    torch.compiler.reset()


class Fresh(torch.nn.Module):
    def forward(self, x: Tensor, w: Tensor) -> tuple[Tensor, ...]:
        return tuple(evaluate(TEXT, {"x": x, "w": w, "gain": 2}).values())


class InPlace(torch.nn.Module):
    def forward(self, x: Tensor, w: Tensor) -> tuple[Tensor, ...]:
        x = x.clone()
        _, top, level = evaluate(TEXT, {"x": x, "w": w, "gain": 2}, out={"y": x}).values()
        return x, top, level


def assert_right(function: Callable[..., tuple[Tensor, ...]], x: Tensor, w: Tensor) -> None:
    y, top, level = function(x, w)
    assert_near(y, exact.normalize(x, mean=False) * w * 2)
    assert torch.equal(top, x.unflatten(-1, (-1, 16)).abs().amax(-1))
    assert_near(level, x.double().mean(-1, keepdim=True))


def arguments(rows: int = 5, width: int = 32, device: str = "cpu") -> tuple[Tensor, Tensor]:
    return torch.randn(rows, width, device=device) + 1, torch.randn(width, device=device)


def reloaded(module: torch.nn.Module, strict: bool) -> torch.nn.Module:
    sizes, file = ({0: torch.export.Dim("rows")}, None), io.BytesIO()
    torch.export.save(torch.export.export(module, arguments(), dynamic_shapes=sizes, strict=strict), file)
    return torch.export.load(io.BytesIO(file.getvalue())).module()


@pytest.mark.parametrize("module", [Fresh(), InPlace()], ids=["fresh", "in place"])
@pytest.mark.parametrize(
    "trace",
    [
        pytest.param(lambda module: reloaded(module, strict=True), id="strict export"),
        pytest.param(lambda module: reloaded(module, strict=False), id="export"),
        pytest.param(lambda module: make_fx(module, tracing_mode="symbolic")(*arguments()), id="make_fx"),
    ],
)
def test_a_trace_holds_the_text_and_takes_another_batch(
    module: torch.nn.Module, trace: Callable[[torch.nn.Module], torch.nn.Module]
) -> None:
    traced = trace(module)
    assert TEXT in traced.code
    assert_right(traced, *arguments(9))


@needs_jit
def test_jit_traces_only_fresh_outputs() -> None:
    assert_right(torch.jit.trace(Fresh(), arguments()), *arguments(9))
    with pytest.raises(mvnorm.Error, match="would lose the writes"):
        torch.jit.trace(InPlace(), arguments())


def compiled(function: Callable[..., Any], device: str = "cpu", dynamic: bool | None = None) -> Callable[..., Any]:
    """On the CPU, Inductor would need a C++ compiler."""
    backend = "aot_eager" if device == "cpu" else "inductor"
    return torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic)


@pytest.mark.parametrize("module", [Fresh(), InPlace()], ids=["fresh", "in place"])
def test_one_compiled_graph_serves_every_size(module: torch.nn.Module, device: str) -> None:
    function = compiled(module, device, dynamic=True)
    assert_right(function, *arguments(5, 32, device))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_right(function, *arguments(9, 64, device))


def test_a_compiled_call_follows_its_numbers() -> None:
    x = torch.randn(3, 8)
    function = compiled(lambda gain, eps: evaluate("y = norm(x) * gain", {"x": x, "gain": gain}, eps=eps)["y"])
    for gain, eps in (2.0, 0.1), (3.0, 0.1), (4.0, 0.5), (4.0, 0.7):
        assert_near(function(gain, eps), exact.normalize(x, eps=eps) * gain)


def test_a_size_that_depends_on_data() -> None:
    def of_some_rows(x: Tensor, w: Tensor) -> tuple[Tensor, ...]:
        return Fresh()(x[x[:, 0] > 1], w)

    x, w = arguments(20)
    results = compiled(of_some_rows)(x, w)
    assert_right(lambda *_: results, x[x[:, 0] > 1], w)


def test_a_compiled_call_writes_into_views_of_a_packed_buffer(device: str) -> None:
    def attend(packed: Tensor) -> None:
        q, k, _ = packed.unbind(1)
        evaluate("q2 = rms(q); k2 = norm(k)", {"q": q, "k": k}, out={"q2": q, "k2": k})

    packed = torch.randn(5, 3, 2, 16, device=device)
    q, k, v = packed.double().unbind(1)
    compiled(attend, device)(packed)
    assert_near(packed, torch.stack([exact.normalize(q, mean=False), exact.normalize(k), v], 1))


def block(x: Tensor, h: Tensor, w: Tensor) -> tuple[Tensor, ...]:
    return tuple(evaluate("sum = x + h; y = norm(sum) * w; level = mean(sum)", {"x": x, "h": h, "w": w}).values())


def assert_trains(function: Callable[..., Any], rows: int = 5, width: int = 32, device: str = "cpu") -> None:
    x, h, w = leaf(rows, width, device=device), leaf(rows, width, device=device), leaf(width, device=device)
    total = lambda: x.double() + h  # noqa: E731
    wanted = lambda: (total(), exact.normalize(total(), scale=w), total().mean(-1, True))  # noqa: E731
    assert_same_function(lambda: tuple(function(x, h, w)), wanted, [x, h, w])


def test_one_compiled_graph_trains_at_every_size(device: str) -> None:
    function = compiled(block, device, dynamic=True)
    assert_trains(function, 5, 32, device)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_trains(function, 9, 64, device)


def test_a_compiled_checkpoint_trains(device: str) -> None:
    assert_trains(compiled(lambda *inputs: checkpoint(block, *inputs, use_reentrant=False), device), device=device)


def test_a_compiled_graph_keeps_only_what_the_backward_step_reads() -> None:
    x, h, w = leaf(5, 32, device="cpu"), leaf(5, 32, device="cpu"), leaf(32, device="cpu")
    total, y, _ = compiled(block)(x, h, w)
    large = [tensor.data_ptr() for tensor in y.grad_fn.saved_tensors if tensor.numel() >= x.numel()]
    assert large == [total.data_ptr()]


@pytest.mark.gpu
def test_inductors_cuda_graphs_train() -> None:
    function = torch.compile(block, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        assert_trains(function, device="cuda")


class Block(torch.nn.Module):
    forward = staticmethod(block)


@pytest.mark.parametrize("with_gradients", [True, False])
@pytest.mark.parametrize(
    "trace",
    [
        pytest.param(lambda *inputs: torch.export.export(Block(), inputs, strict=True).module(), id="strict export"),
        pytest.param(lambda *inputs: torch.export.export(Block(), inputs).module(), id="export"),
        pytest.param(lambda *inputs: make_fx(block, tracing_mode="symbolic")(*inputs), id="make_fx"),
        pytest.param(lambda *inputs: torch.jit.trace(block, inputs), id="jit", marks=needs_jit),
    ],
)
def test_a_trace_trains(trace: Callable[..., Callable[..., Any]], with_gradients: bool) -> None:
    assert_trains(trace(*[torch.randn(shape, requires_grad=with_gradients) for shape in [(5, 32), (5, 32), 32]]))


def test_a_size_that_depends_on_data_trains() -> None:
    x, w = arguments(20)
    function = compiled(lambda x: Fresh()(x[x[:, 0] > 1], w)[0])
    wanted = lambda: exact.normalize(x[x[:, 0] > 1], mean=False) * w * 2  # noqa: E731
    assert_same_function(lambda: function(x), wanted, [x.requires_grad_()])


def test_a_compiled_gradient_is_refused_only_when_it_is_asked_for(device: str) -> None:
    x, w = arguments(device=device)
    function, leaves = compiled(Fresh(), device), [x.requires_grad_(), w.requires_grad_()]
    assert_same_function(lambda: function(x, w)[0], lambda: exact.normalize(x, mean=False) * w * 2, leaves)
    with pytest.raises(mvnorm.Error, match=r"at `top`.* has no gradient"):
        function(x, w)[1].sum().backward()


def test_the_operators_meet_pytorchs_rules(device: str) -> None:
    x = torch.randn(2, 8, 3, 5, device=device).contiguous(memory_format=torch.channels_last)
    call = ("y = w * norm(x) + b; level = mean(x)", "w x b", [torch.randn(8, device=device), x], [0.5])
    sets, outputs = (None, 4, 1, 1e-5, False), [torch.empty_like(x), x.new_empty(2, 4)]
    for operator, extra in (torch.ops.mvnorm.evaluate, ()), (torch.ops.mvnorm.evaluate_into, (outputs,)):
        assert set(torch.library.opcheck(operator.default, (*call, *extra, *sets)).values()) == {"SUCCESS"}
    x.requires_grad_()
    assert set(torch.library.opcheck(torch.ops.mvnorm.evaluate.default, (*call, *sets, True)).values()) == {"SUCCESS"}


def test_meta_tensors_get_shapes_and_types() -> None:
    y, top, level = Fresh()(torch.empty(5, 32, device="meta", dtype=torch.bfloat16), torch.empty(32, device="meta"))
    assert (y.shape, y.dtype, top.shape, level.shape) == ((5, 32), torch.bfloat16, (5, 2), (5, 1))
