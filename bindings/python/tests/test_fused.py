"""The fused forms, and the steps for sharded sets."""

from functools import partial
from typing import Any

import exact
import pytest
import torch
from exact import assert_near, assert_same_function, derivatives, leaf

import mvnorm
from mvnorm import _native
from mvnorm._options import Options
from mvnorm.torch import merge_moments, moments, normalize

SHAPE = (3, 4, 16)
# The options, and the shapes of the tensors besides x.
FORMS: dict[str, tuple[dict[str, Any], dict[str, tuple[int, ...]]]] = {
    "residual rms": ({"mean": False}, {"residual": SHAPE, "scale": (16,)}),
    "broadcast residual": ({}, {"residual": (4, 16)}),
    "residual for each sample": ({}, {"residual": (3, 1, 16)}),
    "residual for each channel": ({"groups": 2}, {"residual": (4,)}),
    "adaLN": ({"scale_offset": 1.0}, {"scale": (3, 1, 16), "bias": (3, 1, 16)}),
    "scale for each element": ({}, {"scale": SHAPE}),
    "group silu": ({"groups": 2, "activation": "silu"}, {"scale": (4,), "bias": (4,)}),
    "onnx mvn": ({"axes": (0, 2), "eps": 0.5, "eps_outside": True}, {}),
    "no variance": ({"variance": False, "activation": "leaky-relu", "alpha": 0.3}, {"bias": (16,)}),
}


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize(("options", "shapes"), FORMS.values(), ids=FORMS)
def test_forms(options: dict[str, Any], shapes: dict[str, tuple[int, ...]], compiled: bool, device: str) -> None:
    torch.compiler.reset()
    ours = torch.compile(normalize, fullgraph=True, backend="aot_eager") if compiled else normalize
    tensors = {name: leaf(*shape, device=device) for name, shape in ({"x": SHAPE} | shapes).items()}
    call = tensors | options
    assert_same_function(lambda: ours(**call), lambda: exact.normalize(**call), list(tensors.values()))


ACTIVATED = {name: ({"activation": name}, {"scale": (16,), "bias": (16,)}) for name in exact.ACTIVATIONS if name}


@pytest.mark.parametrize("order", [2, 3])
@pytest.mark.parametrize(("options", "shapes"), (FORMS | ACTIVATED).values(), ids=FORMS | ACTIVATED)
def test_higher_derivatives(
    options: dict[str, Any], shapes: dict[str, tuple[int, ...]], order: int, device: str
) -> None:
    call = {name: leaf(*shape, device=device) for name, shape in ({"x": SHAPE} | shapes).items()} | options
    for pair in zip(derivatives(normalize, call, order), derivatives(exact.normalize, call, order), strict=True):
        assert_near(*pair)


def test_second_derivatives_along_another_channel_axis(device: str) -> None:
    call = {"x": leaf(*SHAPE, device=device), "scale": leaf(16, device=device)}
    actual = derivatives(partial(normalize, groups=2, channel_axis=-1), call, 2)
    wanted = derivatives(lambda x, scale: exact.normalize(x.mT, groups=2, scale=scale).mT, call, 2)
    for pair in zip(actual, wanted, strict=True):
        assert_near(*pair)


def test_second_derivatives_of_a_constant_set_with_eps_outside(device: str) -> None:
    call = {"x": torch.ones(SHAPE, device=device, requires_grad=True), "scale": leaf(16, device=device)}
    actual = derivatives(partial(normalize, eps=0.5, eps_outside=True), call, 2)
    wanted = derivatives(lambda x, scale: exact.normalize(x, scale=2 * scale, variance=False), call, 2)
    for pair in zip(actual, wanted, strict=True):
        assert_near(*pair)


def test_second_derivatives_with_a_wider_sum_and_rounding(device: str) -> None:
    x, residual = leaf(*SHAPE, device=device, dtype=torch.bfloat16), leaf(*SHAPE, device=device)
    call = {"x": x, "residual": residual, "scale": leaf(16, device=device)}
    actual = derivatives(partial(normalize, round_before_scale=True, out_dtype=torch.float32), call, 2)
    for pair in zip(actual, derivatives(exact.normalize, call, 2), strict=True):
        assert_near(*pair, exact.ERRORS[torch.bfloat16])


@pytest.mark.parametrize("rounds", [False, True])
def test_mixed_types(rounds: bool, device: str) -> None:
    x, residual = leaf(*SHAPE, device=device, dtype=torch.bfloat16), leaf(*SHAPE, device=device)
    call = {"x": x, "residual": residual, "scale": leaf(16, device=device, dtype=torch.float16)}
    assert [t.dtype for t in normalize(**call)] == [torch.bfloat16, torch.float32]
    chosen = normalize(**call, out_dtype=torch.float32, sum_dtype=torch.float16)
    assert [t.dtype for t in chosen] == [torch.float32, torch.float16]
    ours = lambda: normalize(**call, round_before_scale=rounds)  # noqa: E731
    coarse = {2: torch.bfloat16} if rounds else {}
    assert_same_function(ours, lambda: exact.normalize(**call), list(call.values()), coarse)


def test_rounding_before_the_scale_reaches_dscale(device: str) -> None:
    x, scale = torch.randn(1, 16, device=device).bfloat16(), leaf(16, device=device)
    y, _ = normalize(x, residual=torch.zeros(1, 16, device=device), scale=scale, round_before_scale=True)
    assert torch.equal(torch.autograd.grad(y.sum(), scale)[0], normalize(x)[0].float())


@pytest.mark.parametrize("used", [0, 1], ids=["y", "sum"])
def test_one_output_alone_has_gradients(used: int, device: str) -> None:
    x, residual = torch.randn(SHAPE, device=device), leaf(*SHAPE, device=device)
    call = {"x": x, "residual": residual}
    assert_same_function(lambda: normalize(**call)[used], lambda: exact.normalize(**call)[used], [residual])


def test_channel_axis_and_nan_to_zero(device: str) -> None:
    x = torch.randn(SHAPE, device=device)
    x[0, 0, 0] = torch.nan
    wanted = exact.normalize(x.mT, groups=2).mT.nan_to_num()
    assert_near(normalize(x, groups=2, channel_axis=-1, nan_to_zero=True, batch_invariant=True), wanted)


@pytest.mark.parametrize(("dtype", "error"), [(torch.int8, 0.02), (torch.float8_e4m3fn, 0.06)])
def test_quantized(dtype: torch.dtype, error: float, device: str) -> None:
    x, out_scale = torch.randn(SHAPE, device=device), torch.tensor(0.03, device=device)
    y, row_scale = normalize(x, out_dtype=dtype)
    assert (y.dtype, row_scale.shape) == (dtype, (3, 4, 1))
    assert_near(y.float() * row_scale, exact.normalize(x), error)
    assert_near(normalize(x, out_dtype=dtype, out_scale=out_scale).float() * out_scale, exact.normalize(x), error)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("sets", [{"axes": (-1,), "mean": False}, {"axes": (0, 1, 2)}, {"groups": 2}], ids=str)
def test_shards_make_the_whole(sets: dict[str, Any], compiled: bool, device: str) -> None:
    def sharded(x: torch.Tensor) -> torch.Tensor:
        shards = x.split([5, 0, 11], -1)
        merged = merge_moments(torch.stack([moments(shard, **sets) for shard in shards]))
        return torch.cat([normalize(shard, moments=merged, **sets) for shard in shards], -1)

    torch.compiler.reset()
    x = torch.randn(SHAPE, device=device) + 100
    run = torch.compile(sharded, fullgraph=True, backend="aot_eager") if compiled else sharded
    assert_near(run(x), exact.normalize(x, **sets))


def test_the_moments_of_eight_axes_merge() -> None:
    x = torch.randn([2] * 7 + [6])
    assert_near(merge_moments(torch.stack([moments(half) for half in x.chunk(2, -1)])), moments(x), 1e-5)


def test_the_sum_beside_a_quantized_y_has_a_gradient(device: str) -> None:
    x, residual = leaf(*SHAPE, device=device), leaf(*SHAPE, device=device)
    (normalize(x, residual=residual, out_dtype=torch.int8)[1] * 3).sum().backward()
    assert (x.grad == 3).all() and (residual.grad == 3).all()


def test_an_option_of_the_wrong_type_is_named() -> None:
    with pytest.raises(TypeError, match=r"^mean: .*bool"):
        normalize(torch.randn(SHAPE), mean=0)


def test_what_has_no_gradient_says_so() -> None:
    x = leaf(*SHAPE, device="cpu")
    for y in (normalize(x, moments=moments(x)), normalize(x, out_dtype=torch.float8_e4m3fn)[0]):
        with pytest.raises(mvnorm.Error, match="no gradient"):
            y.float().sum().backward()
    with pytest.raises(mvnorm.Error, match="forward-mode"):
        torch.func.jvp(normalize, (x,), (x,))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"x": torch.zeros(SHAPE, dtype=torch.float64)}, "f64"),
        ({"x": torch.zeros(SHAPE, dtype=torch.int32)}, "type"),
        ({"x": torch.zeros(())}, "axes"),
        ({"axes": 3}, "axis 3"),
        ({"axes": 1, "groups": 2}, "both"),
        ({"groups": 3}, "3 groups"),
        ({"groups": -1}, "negative"),
        ({"channel_axis": -1}, "groups"),
        ({"scale": torch.zeros(2, 1, 16)}, r"\[3, 4, 16\]"),
        ({"residual": torch.zeros(4, 3, 16)}, r"\[4, 3, 16\]"),
        ({"eps": -1.0}, "epsilon"),
        ({"activation": "swish"}, "swish"),
        ({"sum_dtype": torch.float32}, "residual"),
        ({"out_dtype": torch.int8, "out_scale": torch.ones(3)}, "one element"),
        ({"moments": torch.zeros(4, 3, 3, dtype=torch.float64)}, r"\[3, 4, 3\]"),
        ({"moments": torch.zeros(3, 4, 3)}, "f64"),
    ],
)
def test_mistakes(call: dict[str, Any], message: str) -> None:
    normalize(torch.zeros(SHAPE), residual=torch.zeros(SHAPE))
    with pytest.raises(mvnorm.Error, match=message):
        normalize(**({"x": torch.zeros(SHAPE)} | call))


def test_the_operator_meets_pytorchs_rules(device: str) -> None:
    x, residual, scale = leaf(*SHAPE, device=device), leaf(*SHAPE, device=device), leaf(16, device=device)
    arguments = (x, residual, scale, None, None, None, None, None, True, *Options([-1]))
    assert set(torch.library.opcheck(torch.ops.mvnorm.normalize.default, arguments).values()) == {"SUCCESS"}


def test_the_cache_ignores_the_batch_and_is_bounded() -> None:
    def step(*shape: int) -> int:
        x = leaf(*shape, device="cpu")
        normalize(x, residual=x, scale=leaf(shape[-1], device="cpu"))[0].backward(x.detach())
        return _native.cached_operations()

    for width in range(1, 200):
        assert step(2, 3, width) <= 256
    _native.clear_cache()
    assert [step(batch, tokens, 7) for batch, tokens in [(2, 3), (1, 1), (1, 9), (5, 1), (0, 4)]] == [2] * 5
