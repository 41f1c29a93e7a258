"""The first and higher derivatives of formulas, called eagerly, against PyTorch in f64."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import exact
import pytest
import torch
from exact import assert_near, assert_same_function, derivatives, leaf, rounded
from torch import Tensor
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import mvnorm
from mvnorm import _native
from mvnorm.torch import evaluate

SHAPE = (3, 4, 16)
ADD_RMS = "sum = x + h; y = rms(sum) * w"
norm = exact.normalize


def rms(x: Tensor) -> Tensor:
    return norm(x, mean=False)


def turned(n: Tensor) -> Tensor:
    return torch.cat((-n[..., 8:], n[..., :8]), -1)


class Case(NamedTuple):
    text: str
    exact: Callable[..., Any]
    shapes: dict[str, tuple[int, ...]]
    """Of the inputs besides x."""
    sets: dict[str, Any] | None = None

    def leaves(self, device: str) -> dict[str, Tensor]:
        return {name: leaf(*shape, device=device) for name, shape in ({"x": SHAPE} | self.shapes).items()}

    def ours(self, **inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(evaluate(self.text, inputs, **self.sets or {}).values())

    def theirs(self, **inputs: Tensor) -> Any:
        return self.exact(**{name: tensor.double() for name, tensor in inputs.items()})


CASES = {
    "add rms": Case(ADD_RMS, lambda x, h, w: (x + h, rms(x + h) * w), {"h": SHAPE, "w": (16,)}),
    "adaLN": Case(
        "sum = h + gate * x; y = norm(sum) * (1 + scale) + shift",
        lambda x, h, gate, scale, shift: (h + gate * x, norm(h + gate * x) * (1 + scale) + shift),
        {"h": SHAPE, "gate": (3, 1, 16), "scale": (3, 1, 16), "shift": (3, 1, 1)},
    ),
    "sandwich": Case(
        "y = rms(h + rms(x) * row) * silu(gate)",
        lambda x, h, row, gate: rms(h + rms(x) * row) * functional.silu(gate),
        {"h": (4, 16), "row": (3, 4, 1), "gate": SHAPE},
    ),
    "rotation": Case(
        "let n = rms(x) * w; y = n * cos + rotate(n, 8)",
        lambda x, w, cos: rms(x) * w * cos + turned(rms(x) * w),
        {"w": (16,), "cos": (3, 1, 16)},
    ),
    "groups": Case(
        "y = silu(norm(x + time) * w); spread = var(x)",
        lambda x, time, w: (
            norm(x + time, groups=2, scale=w, activation="silu"),
            x.view(3, 2, 32).var(2, correction=0),
        ),
        {"time": (3, 4, 1), "w": (4,)},
        {"groups": 2},
    ),
    "channels last": Case(
        "y = norm(x) * w",
        lambda x, w: norm(x.mT, groups=2, scale=w).mT,
        {"w": (16,)},
        {"groups": 2, "channel_axis": -1},
    ),
    "batch": Case(
        "y = norm(x, exp(e)) * w; level = mean(x); power = mean_square(x)",
        lambda x, e, w: (norm(x, axes=(0, 2), eps=e.exp()) * w, x.mean((0, 2), True), x.square().mean((0, 2), True)),
        {"e": (4, 1), "w": (4, 1)},
        {"axes": (0, 2)},
    ),
    # The first reads y in place of b, and the second reads only what was saved of x.
    "read output": Case("y = exp((norm(x) + b) / 4)", lambda x, b: ((norm(x) + b) / 4).exp(), {"b": SHAPE}),
    "unread input": Case("y = a * mean(x)", lambda x, a: a * x.mean(-1, True), {"a": SHAPE}),
    "taken names": Case(
        "saved = rms(x) * dx; dsaved = saved + _dx",
        lambda x, dx, _dx: (rms(x) * dx, rms(x) * dx + _dx),
        {"dx": (16,), "_dx": SHAPE},
    ),
}
# Of v, which is normalized, and of a.
FUNCTIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "-v / (3 + abs(a)) + min(v, a) * max(v, a * a)": lambda v, a: -v / (3 + a.abs()) + v.minimum(a) * v.maximum(a * a),
    "sqrt(exp(v) + 1) * rsqrt(a * a + 1)": lambda v, a: (v.exp() + 1).sqrt() * (a * a + 1).rsqrt(),
    "ln(softplus(v) + 1) * erf(a)": lambda v, a: (functional.softplus(v) + 1).log() * a.erf(),
    "relu(v) * sigmoid(a) + tanh(v) * a": lambda v, a: v.relu() * a.sigmoid() + v.tanh() * a,
    "gelu(v) * gelu_tanh(a)": lambda v, a: functional.gelu(v) * functional.gelu(a, approximate="tanh"),
    "leaky_relu(v, a) * elu(v, a)": lambda v, a: torch.where(v > 0, v * v, a * v * a * v.expm1()),
    "if v <= a { v * a } else if v > 1 { v * v } else { a }": lambda v, a: (v * a).where(
        v <= a, (v * v).where(v > 1, a)
    ),
}
CASES |= {
    text: Case(f"let v = norm(x); y = {text}", lambda x, a, function=function: function(norm(x), a), {"a": SHAPE})
    for text, function in FUNCTIONS.items()
}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


@each_case
def test_gradients(case: Case, device: str) -> None:
    inputs = case.leaves(device)
    assert_same_function(lambda: case.ours(**inputs), lambda: case.theirs(**inputs), list(inputs.values()))


def test_the_gradient_of_a_tensor_with_no_axes(device: str) -> None:
    # Its higher derivatives are sums that cancel, which no bound on a relative error holds.
    case = CASES["adaLN"]
    test_gradients(case._replace(shapes=case.shapes | {"shift": ()}), device)


@each_case
@pytest.mark.parametrize("order", [2, 3])
def test_higher_derivatives(case: Case, order: int, device: str) -> None:
    inputs = case.leaves(device)
    for pair in zip(derivatives(case.ours, inputs, order), derivatives(case.theirs, inputs, order), strict=True):
        assert_near(*pair)


def test_a_second_derivative_beside_what_has_no_gradient(device: str) -> None:
    c = torch.randn(3, 4, 16, device=device)
    text = "y = rms(x) * rms(x) * (ceil_pow2(amax(c, 16)) + (c * 99) as i8 / 99 + (c * 300) as f8e4m3 / 448 + amax(c))"
    top, eighths = c.abs().amax(-1, True), (c * 300).clamp(-448, 448).to(torch.float8_e4m3fn).float()
    factor = top.log2().ceil().exp2() + (c * 99).round().clamp(-127, 127) / 99 + eighths / 448 + top
    call = {"x": leaf(*SHAPE, device=device)}
    actual = derivatives(lambda x: evaluate(text, {"x": x, "c": c})["y"], call, 2)
    assert_near(*actual, *derivatives(lambda x: rms(x).square() * factor, call, 2))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_f32_gradients_beside_16_bits_keep_their_own_bound(dtype: torch.dtype, device: str) -> None:
    x, h = leaf(*SHAPE, device=device, dtype=dtype), leaf(*SHAPE, device=device, dtype=dtype)
    w, b, keep = leaf(16, device=device), leaf(16, device=device), torch.rand(SHAPE, device=device) < 0.9
    inputs = {"x": x, "h": h, "w": w, "b": b, "keep": keep, "rate": 0.5}
    ours = lambda: tuple(evaluate("sum = x * keep / rate + h; y = norm(sum) * w + b", inputs).values())  # noqa: E731

    def theirs() -> tuple[Tensor, Tensor]:
        total = rounded(x.double() * keep / 0.5 + h, dtype)
        return total, norm(total, scale=w, bias=b)

    assert_same_function(ours, theirs, [x, h, w, b])


@pytest.mark.parametrize("used", [0, 1])
@pytest.mark.parametrize(
    "case",
    [
        CASES["add rms"],
        # With both outputs' gradients the step reads x alone. With only y's it would as soon read s.
        Case("y = 2 * rms(x); s = x + c; z = norm(s)", lambda x, c: (2 * rms(x), x + c, norm(x + c)), {"c": (16,)}),
    ],
    ids=["add rms", "other reads"],
)
def test_one_output_alone_has_a_gradient(case: Case, used: int, device: str) -> None:
    inputs = case.leaves(device)
    assert_same_function(lambda: case.ours(**inputs)[-used], lambda: case.theirs(**inputs)[-used], [inputs["x"]])


class Operators(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[str, Any, Any]] = []

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        self.calls.append((func.name(), args, result := func(*args, **kwargs or {})))
        return result


def test_the_backward_pass_is_one_call_with_what_it_needs(device: str) -> None:
    inputs = CASES["add rms"].leaves(device)
    inputs["w"].requires_grad_(False)
    total, y = evaluate(ADD_RMS, inputs).values()
    kept = y.grad_fn.saved_tensors
    assert [t.data_ptr() for t in kept[1:]] == [total.data_ptr(), inputs["w"].data_ptr()] and kept[0].numel() == 12
    dy = torch.randn(16, device=device).expand(SHAPE)
    with Operators() as seen:
        dx, dh = torch.autograd.grad(y, (inputs["x"], inputs["h"]), dy)
    [(name, arguments, results)] = [call for call in seen.calls if call[0] != "aten::detach"]
    assert name == "mvnorm::evaluate_backward" and arguments[6] == "y" and arguments[7][0].stride() == (0, 0, 1)
    assert len(results) == 1 and dx.data_ptr() == dh.data_ptr()
    assert_near(dx, *torch.autograd.grad(CASES["add rms"].theirs(**inputs)[1], inputs["x"], dy))


def test_inputs_that_are_not_read_are_freed() -> None:
    x = leaf(*SHAPE, device="cpu") * 2
    reference, outputs = weakref.ref(x), evaluate(ADD_RMS, {"x": x, "h": x + 1, "w": 2})
    del x
    assert reference() is None and outputs["y"].requires_grad


def test_gradients_lie_as_their_inputs_do(device: str) -> None:
    x, h = leaf(2, 6, 5, 7, device=device), leaf(2, 5, 7, 6, device=device).permute(0, 3, 1, 2)
    ours = lambda: evaluate("y = norm(x + h)", {"x": x, "h": h}, groups=3)["y"]  # noqa: E731
    assert [g.stride() for g in torch.autograd.grad(ours(), (x, h), h)] == [x.stride(), h.stride()]
    assert_same_function(ours, lambda: norm(x.double() + h, groups=3), [x, h])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_input_that_only_lacks_axes_is_not_summed(dtype: torch.dtype, device: str) -> None:
    place, x = leaf(5, 16, device=device), leaf(1, 5, 16, device=device, dtype=dtype)
    ours = lambda: evaluate("y = rms(place + x)", {"place": place, "x": x})["y"]  # noqa: E731
    assert ours().dtype == dtype
    assert_same_function(ours, lambda: rms(place.double() + x), [place, x])
    y = ours()
    step = y.grad_fn.call[0].derivation.step(("y",), ("place", "x"), True)
    assert not any(is_summed for *_, is_summed in step.allowed().results())
    y.backward(x)
    assert place.grad.data_ptr() != x.grad.data_ptr()


@pytest.mark.parametrize("create_graph", [False, True])
def test_sets_with_no_elements_give_zeros(create_graph: bool, device: str) -> None:
    inputs = {"x": leaf(3, 0, device=device), "w": leaf(3, 1, device=device)}
    outputs = list(evaluate("y = norm(x) * w; level = mean(x + w)", inputs).values())
    dx, dw = torch.autograd.grad(
        outputs, [*inputs.values()], [*map(torch.ones_like, outputs)], create_graph=create_graph
    )
    assert dx.shape == (3, 0) and torch.equal(dw, torch.zeros_like(dw))


def test_a_new_batch_prepares_nothing(device: str) -> None:
    _native.clear_cache()
    case = CASES["adaLN"]
    for batch in 3, 16, 0:
        sizes = {"x": 4, "h": 4, "gate": 1, "scale": 1}
        inputs = {name: leaf(batch, size, 16, device=device) for name, size in sizes.items()}
        inputs["shift"] = leaf(16, device=device)
        assert_same_function(lambda i=inputs: case.ours(**i), lambda i=inputs: case.theirs(**i), [*inputs.values()])
        assert _native.cached_operations() == 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant: bool, device: str) -> None:
    case = CASES["add rms"]
    inputs = case.leaves(device)
    outputs = checkpoint(lambda x, h, w: case.ours(x=x, h=h, w=w), *inputs.values(), use_reentrant=reentrant)
    seeds = [torch.randn_like(output) for output in outputs]
    torch.autograd.backward(outputs, seeds)
    wanted = torch.autograd.grad(case.theirs(**inputs), list(inputs.values()), seeds)
    for tensor, gradient in zip(inputs.values(), wanted, strict=True):
        assert_near(tensor.grad, gradient)


def test_gradients_that_have_no_memory() -> None:
    x, seeds = leaf(2, 8, device="cpu"), torch.randn(3, 2, 8)

    def gradients(function: Callable[[], Tensor]) -> list[tuple[Tensor, ...]]:
        lazy_zeros = torch.autograd.grad(function().sgn().sum(), x)
        return [lazy_zeros, torch.autograd.grad(function(), x, seeds, is_grads_batched=True)]

    torch.testing.assert_close(
        gradients(lambda: evaluate("y = rms(x)", {"x": x})["y"]), gradients(lambda: rms(x).float())
    )


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize(
    ("output", "cause"), [("amax(x)", "`amax`"), ("y * ceil_pow2(x)", "`ceil_pow2`"), ("y as f8e4m3", "quantized")]
)
def test_only_a_gradient_through_what_has_none_is_refused(output: str, cause: str, create_graph: bool) -> None:
    x = leaf(*SHAPE, device="cpu")
    ours = lambda: evaluate(f"y = rms(x); other = {output}", {"x": x})  # noqa: E731
    assert_same_function(lambda: ours()["y"], lambda: rms(x), [x])
    with pytest.raises(mvnorm.Error, match=f"{cause}.* has no gradient"):
        torch.autograd.grad(sum(t.float().sum() for t in ours().values()), x, create_graph=create_graph)


def test_too_many_names_are_refused_only_going_backward() -> None:
    inputs = {f"x{number}": leaf(2, 8, device="cpu") for number in range(20)}
    y = evaluate(f"y = rms({' + '.join(inputs)})", inputs)["y"]
    assert_near(y, rms(sum(inputs.values())))
    with pytest.raises(mvnorm.Error, match="at most 19"):
        y.sum().backward()


def test_changing_what_is_read_before_the_backward_pass_raises() -> None:
    total, y = evaluate(ADD_RMS, CASES["add rms"].leaves("cpu")).values()
    total.add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


@pytest.mark.gpu
def test_a_graph_replays_both_passes() -> None:
    case, graph = CASES["adaLN"], torch.cuda.CUDAGraph()
    inputs, seeds = case.leaves("cuda"), torch.randn(2, *SHAPE, device="cuda").unbind()
    with torch.cuda.graph(graph):
        gradients = torch.autograd.grad(case.ours(**inputs), list(inputs.values()), seeds)
    _native.clear_cache()
    inputs["x"].detach().normal_()
    graph.replay()
    for pair in zip(gradients, torch.autograd.grad(case.theirs(**inputs), list(inputs.values()), seeds), strict=True):
        assert_near(*pair)
