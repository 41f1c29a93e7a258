"""What the backend's pass finds, and what it must leave."""

import math
from collections.abc import Callable

import pytest
import torch
import torch.nn.functional as F
from backend_runs import assert_like_eager, compiled, leaf, rms, watching
from torch import Tensor, fx, nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from mvnorm.torch._match import Matcher

RMS, NORM = "y1 = rms(x1, 1e-6) as f32", "y1 = norm(x1, 1e-6) as f32"


def by_hand(x: Tensor, axes: int | tuple[int, ...] = -1) -> Tensor:
    mean = x.mean(axes, keepdim=True)
    return (x - mean) / torch.sqrt((x - mean).pow(2).mean(axes, keepdim=True) + 1e-6)


def variance_first(x: Tensor) -> Tensor:
    return torch.rsqrt(1e-6 + x.var(-1, unbiased=False))[..., None] * (x - x.mean(-1).unsqueeze(-1))


def both_moments(x: Tensor) -> Tensor:
    var, mean = torch.var_mean(x, -1, correction=0, keepdim=True)
    return (x - mean) * (var + 1e-6) ** -0.5


def in_place(x: Tensor) -> Tensor:
    return x * x.square().mean(-1, keepdim=True).add_(1e-6).rsqrt_()


SPELLINGS = {
    "rms_norm": (lambda x: F.rms_norm(x, (16,), eps=1e-6), RMS),
    "pow": (rms, RMS),
    "sum": (lambda x: x / ((x * x).sum(-1, keepdim=True) / 16 + 1e-6).sqrt(), RMS),
    "in place": (in_place, RMS),
    "flattened": (lambda x: rms(x.flatten(0, 2)).view(x.shape), RMS),
    "layer_norm": (lambda x: F.layer_norm(x, (4, 16), eps=1e-6), NORM),
    "by hand": (by_hand, NORM),
    "variance first": (variance_first, NORM),
    "var_mean": (both_moments, NORM),
    "group_norm": (lambda x: F.group_norm(x, 3, eps=1e-6), NORM),
    "groups by hand": (lambda x: by_hand(x.reshape(2, 3, -1)).reshape(x.shape), NORM),
    "instance_norm": (lambda x: F.instance_norm(x, eps=1e-6), NORM),
    "batch_norm": (lambda x: F.batch_norm(x, None, None, training=True, eps=1e-6), NORM),
    "channels": (lambda x: F.layer_norm(x.permute(0, 2, 3, 1), (6,), eps=1e-6).permute(0, 3, 1, 2), NORM),
    "normalize": (lambda x: F.normalize(x, dim=1), None),
    "epsilon outside": (lambda x: (x - x.mean(-1, True)) / (x.std(-1, False, True) + 1e-3), None),
    "length": (lambda x: x / (x.norm(2, -1, keepdim=True) / math.sqrt(16) + 1e-6), None),
    "raw moments": (lambda x: (x - x.mean(1, True)) * ((x * x).mean(1, True) - x.mean(1, True) ** 2).rsqrt(), None),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_norm_is_found_however_it_is_spelled(name: str) -> None:
    function, text = SPELLINGS[name]
    seen = assert_like_eager(function, leaf(2, 6, 4, 16))
    assert [call for call in seen.calls if call != "laid_out"] == ["evaluate"]
    assert text is None or seen.formulas == [text]


def halves(x: Tensor) -> Tensor:
    return torch.cat((-x[..., 8:], x[..., :8]), -1)


NEIGHBOURS = {
    "activations": lambda x, g, w: F.gelu(rms(F.elu(x, 0.5)), approximate="tanh") + F.mish(g) * F.leaky_relu(w, 0.2),
    "clamps": lambda x, g, w: F.relu6(rms(x) * 4).clamp(0, 6) + F.hardswish(g) - torch.maximum(g, w),
    "choices": lambda x, g, w: torch.where(rms(x) > w, g, -1.5).masked_fill(g <= 0, 2.0) + (x < 1),
    "arithmetic": lambda x, g, w: torch.addcmul(1 - w, rms(x).sub(g, alpha=2), 2 / (g.abs() + 1), value=-3) ** 3,
    "halves": lambda x, g, w: (n := rms(x)) * g + halves(n) * w,
    "pairs": lambda x, g, w: (n := rms(x)) * g + torch.stack((-n[..., 1::2], n[..., ::2]), -1).flatten(-2) * w,
    "rotation first": lambda x, g, w: rms(x * g + halves(x) * w),
    "heads": lambda x, g, w: rms(x.unflatten(-1, (2, 8))).transpose(1, 2) * g[:, None, :, :8] * w[:8],
    "weights for instances": lambda x, g, w: F.instance_norm(x.transpose(1, 2), weight=w, bias=w) * g.mT,
    "a residual in place": lambda x, g, w: F.relu(F.layer_norm(x, (16,), w).add_(g), inplace=True),
    "a sum with another user": lambda x, g, w: (rms(total := x + g) * w, total.view(-1, 16)),
    "one result twice": lambda x, g, w: (rms(x) * w + g,) * 2,
}


@pytest.mark.parametrize("name", NEIGHBOURS)
def test_neighbours_join_the_formula(name: str) -> None:
    seen = assert_like_eager(NEIGHBOURS[name], leaf(2, 5, 16), leaf(2, 5, 16), leaf(16))
    assert [call for call in seen.calls if call not in ("laid_out", "getattr")] == ["evaluate"]


def test_the_programs_casts_are_kept() -> None:
    def function(x: Tensor, w: Tensor) -> Tensor:
        return (rms((x + 1).float()).to(torch.float16) * w).float() * 3

    x, w = leaf(5, 16, dtype=torch.bfloat16).detach(), leaf(16, dtype=torch.float16).detach()
    seen = assert_like_eager(function, x, w, error=1e-4)
    assert seen.formulas == ["y1 = ((rms((x1 + 1) as bf16, 1e-6) as f16 * p1) as f16 * 3) as f32"]


def test_every_step_rounds_if_inductor_is_told_to() -> None:
    options = {"mvnorm.take_all": True, "emulate_precision_casts": True}
    x = leaf(5, 16, dtype=torch.bfloat16).detach()
    seen = assert_like_eager(lambda x: F.layer_norm(x * 3, (16,)) * 5 + 1, x, options=options, error=1e-3)
    assert seen.formulas == ["y1 = ((norm((x1 * 3) as bf16, 1e-5) as bf16 * 5) as bf16 + 1) as bf16"]


def test_a_row_of_zeros_has_pytorchs_gradient() -> None:
    x = torch.cat([torch.zeros(1, 8), torch.randn(2, 8)]).requires_grad_()
    assert assert_like_eager(lambda x: x / (x.norm(dim=-1, keepdim=True) + 0.1), x).formulas


def shares_its_variance(x: Tensor) -> tuple[Tensor, Tensor]:
    variance = x.pow(2).mean(-1, keepdim=True)
    return x * torch.rsqrt(variance + 1e-6), variance


def shares_its_deviations(x: Tensor) -> tuple[Tensor, Tensor]:
    centred = x - x.mean(-1, keepdim=True)
    return rms(centred), centred


def changes_its_scale(x: Tensor) -> Tensor:
    scale = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
    scale[0] = 1
    return x * scale


def changes_its_input(x: Tensor) -> Tensor:
    scale = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
    x[0] += 1
    return x * scale


EXPOSED = "has an intermediate value that another call uses or changes"
NEAR_MISSES = {
    "unbiased": (
        lambda x: (x - x.mean(-1, True)) / (x.var(-1, keepdim=True) + 1e-6).sqrt(),
        "has an unbiased variance",
    ),
    "softmax": (lambda x: x.exp() / x.exp().sum(-1, keepdim=True), None),
    "centring": (lambda x: x - x.mean(-1, keepdim=True), None),
    "a loss": (lambda x: (x - 1).pow(2).mean(-1), None),
    "another length": (lambda x: F.normalize(x, p=1), "has a length of order 1"),
    "f64": (lambda x: F.layer_norm(x.double(), (16,)), "computes in float64"),
    "shared variance": (shares_its_variance, EXPOSED),
    "shared deviations": (shares_its_deviations, EXPOSED),
    "changed scale": (changes_its_scale, EXPOSED),
    "changed input": (changes_its_input, None),
    "detached scale": (lambda x: x * x.pow(2).mean(-1, keepdim=True).rsqrt().detach(), EXPOSED),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_left(name: str) -> None:
    function, reason = NEAR_MISSES[name]
    seen = assert_like_eager(function, torch.randn(5, 16))
    assert not seen.formulas
    assert seen.reasons == ([] if reason is None else [reason])


def overwrites_the_result(x: Tensor, g: Tensor) -> Tensor:
    y = F.layer_norm(x + g, (16,)).relu() * 2
    y[0] = 0
    return y * g


def overwrites_through_a_view(x: Tensor, g: Tensor) -> Tensor:
    y = rms(x) * 2
    y.view(-1).add_(1)
    return y * g


def overwrites_an_input_later(x: Tensor, g: Tensor) -> Tensor:
    h = x.cumsum(0)
    y = rms(h + g)
    h[1] *= 2
    return y * h


def keeps_an_old_view(x: Tensor, g: Tensor) -> Tensor:
    y = rms(x) * 2
    first = y[0]
    y += g
    return y + first


def transposes_in_place(x: Tensor, g: Tensor) -> Tensor:
    y = rms(x) * 2
    y.t_()
    return y * g


def stops_gradients(x: Tensor, g: Tensor) -> Tensor:
    y = rms(x)
    with torch.no_grad():
        gate = y * g
    return y * gate * y.detach()


def needs_the_sum_early(x: Tensor, g: Tensor) -> Tensor:
    total = x + g
    return rms(total) * total.cumsum(0)


def shares_a_half(x: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    low, high = (y := rms(x)).chunk(2, -1)
    return y * g + torch.cat((-high, low), -1), low


def swaps_other_halves(x: Tensor, g: Tensor) -> Tensor:
    low, high = (y := rms(x)).chunk(2, -1)
    return y * g + torch.cat((-low, high), -1) + torch.cat((-y[8:], y[:8]), 0)


def adds_its_transpose(x: Tensor, g: Tensor) -> Tensor:
    return (y := rms(x) * g) + y.T + by_hand(y, 0)


class Flipped(torch.autograd.Function):
    @staticmethod
    def forward(_: object, x: Tensor) -> Tensor:
        return x * 1

    @staticmethod
    def backward(_: object, gradient: Tensor) -> Tensor:
        return -gradient


def has_its_own_gradient(x: Tensor, g: Tensor) -> Tensor:
    return Flipped.apply(rms(x)) * g


@pytest.mark.parametrize(
    "function",
    [
        *(overwrites_the_result, overwrites_through_a_view, overwrites_an_input_later, keeps_an_old_view),
        *(stops_gradients, needs_the_sum_early, shares_a_half, swaps_other_halves, adds_its_transpose),
        *(transposes_in_place, has_its_own_gradient),
    ],
)
def test_a_formula_stops_at_a_hazard(function: Callable[..., Tensor]) -> None:
    assert assert_like_eager(function, leaf(16, 16), leaf(16, 16)).formulas


@pytest.mark.parametrize("hooked", range(3))
def test_a_hook_sees_the_uses_that_came_before_it(hooked: int) -> None:
    def function(x: Tensor, g: Tensor) -> Tensor:
        values = [total := x + 1, y := F.layer_norm(total, (16,)), gated := y * g]
        result = F.silu(gated)
        values[hooked].register_hook(lambda gradient: gradient * 3)
        return result + rms(g.cumsum(0))

    assert assert_like_eager(function, leaf(4, 16), leaf(4, 16), fullgraph=False).formulas


KINKS = {
    "clamp from below": lambda y, _: y.clamp(min=0),
    "clamp from above": lambda y, _: y.clamp_max(0),
    "clamp": lambda y, _: y.clamp(0, 1) + y.clamp(-1, 0) * 3,
    "clamp by tensors": lambda y, g: y.clamp(min=g) + y.clamp_max(g) * 3,
    "maximum": lambda y, g: torch.maximum(y, g) + torch.minimum(y, g) * 3,
    "activations": lambda y, _: y.abs() + y.relu() * 2 + F.leaky_relu(y, 0.3) * 4 + F.elu(y, 0.5) * 8,
    "hardtanh": lambda y, _: F.relu6(y) + F.hardtanh(y, -1.0, 0.0) * 3,
    "hardswish": lambda y, _: F.hardswish(y + 3) + F.hardswish(y - 3) * 2,
    "hardsigmoid": lambda y, _: F.hardsigmoid(y + 3) + F.hardsigmoid(y - 3) * 2,
}


@pytest.mark.parametrize("kink", KINKS)
def test_the_slope_at_a_kink_is_this_versions(kink: str) -> None:
    x, g = (torch.randn(3, 8).index_fill(1, torch.arange(4), 0).requires_grad_() for _ in range(2))
    assert assert_like_eager(lambda x, g: KINKS[kink](rms(x), g), x, g).calls == ["evaluate"]


def test_an_input_of_batch_norm_may_be_reshaped_later() -> None:
    def function(x: Tensor, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        y = F.batch_norm(h := x * 2, mean, variance, training=True)
        return y, h.unsqueeze_(0)

    assert not assert_like_eager(function, torch.randn(2, 5, 4), torch.zeros(5), torch.ones(5)).formulas


def test_what_depends_on_data_is_left() -> None:
    seen = assert_like_eager(lambda x, eps: rms(x, eps.item()), torch.randn(4, 8), torch.tensor(0.1))
    assert seen.reasons == ["has a number that depends on data"]
    seen = assert_like_eager(lambda x: F.dropout(x[x[:, 0, 0] > 0].transpose(0, 1), 0.1), torch.randn(9, 5, 8))
    assert "dropout" in seen.calls


def over_rows(x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:])


def through_int8(x: Tensor) -> Tensor:
    return (over_rows(x) * 20).round().clamp(-127, 127).to(torch.int8).float()


def undoes_a_norm(x: Tensor, g: Tensor) -> Tensor:
    y, mean, rstd = torch.native_layer_norm(x, (16,), None, None, 1e-5)
    return y / rstd + mean * g


STOPS = {
    "a comparison": lambda x, _: (over_rows(x) > 0).float(),
    "a choice": lambda x, g: torch.where(g > 0, rms(x.detach()), 0),
    "int8": lambda x, _: through_int8(x) * 0.05,
    "int8 and a learnt scale": lambda x, g: through_int8(x) * g,
    "a fused norm's statistics": undoes_a_norm,
}


@pytest.mark.parametrize("stop", STOPS)
def test_gradients_stop_where_pytorchs_do(stop: str) -> None:
    assert assert_like_eager(STOPS[stop], leaf(4, 16), leaf(4, 16)).formulas


@torch.library.custom_op("mvnorm_tests::is_overflowed", mutates_args=["flag"])
def is_overflowed(x: Tensor, flag: Tensor) -> None:
    flag.fill_(1)


def test_an_operator_that_is_named_as_a_question_stays() -> None:
    assert_like_eager(lambda x, flag: is_overflowed(x, flag) or x + flag, torch.randn(4), torch.zeros(1))


def test_attentions_mask_keeps_its_type() -> None:
    q, mask = torch.randn(1, 2, 16, 8).bfloat16(), torch.randn(16, 16)
    seen = assert_like_eager(lambda q, m: F.scaled_dot_product_attention(q, q, q, rms(m) + 100), q, mask, error=4e-3)
    assert seen.formulas == ["y1 = (rms(x1, 1e-6) + 100) as f32"]


def test_numbers_are_added_in_their_order() -> None:
    assert assert_like_eager(lambda x: rms(x) * 10 + 12582912.0 + -12582912.0, torch.randn(4, 16)).calls == ["evaluate"]


def test_no_gradient_is_taken_through_a_scale() -> None:
    def scaled(x: Tensor) -> Tensor:
        return (y := rms(x)) / y.abs().amax(-1, keepdim=True)

    assert "amax" not in assert_like_eager(scaled, leaf(5, 16)).formulas[0]
    assert "amax" in assert_like_eager(scaled, torch.randn(5, 16)).formulas[0]


def test_a_convolutions_bias_moves_into_the_formula() -> None:
    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 4, 1))
    seen = assert_like_eager(model, torch.randn(2, 3, 4, 4))
    assert seen.report.taken == [("1", "y1 = silu(norm(x1 + p1, 1e-5) * p2 + p3) as f32")]
    assert seen.calls == ["conv2d", "evaluate", "conv2d"]


@pytest.mark.parametrize("learns", [False, True])
def test_a_products_bias_moves_only_if_it_needs_a_gradient(learns: bool) -> None:
    model = nn.Sequential(nn.Linear(3, 8), nn.LayerNorm(8, elementwise_affine=False)).requires_grad_(learns)
    seen = assert_like_eager(model, leaf(2, 5, 3))
    assert seen.formulas == [f"y1 = norm(x1{' + p1' * learns}, 1e-5) as f32"]
    assert seen.calls == ["linear", "evaluate"]


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
def test_a_copy_for_a_convolution_is_dropped_if_that_would_undo_it(layout: torch.memory_format) -> None:
    def function(x: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
        total = x + 1
        return F.group_norm(total, 2), F.conv2d(total.contiguous(), w)

    x, w = leaf(2, 4, 5, 5).to(memory_format=torch.channels_last), leaf(4, 4, 3, 3).to(memory_format=layout)
    seen = assert_like_eager(function, x.detach(), w.detach())
    assert ("contiguous" in seen.calls) == (layout == torch.contiguous_format)


def test_batch_norm_updates_its_running_statistics() -> None:
    model = nn.Sequential(nn.BatchNorm2d(6, momentum=0.3), nn.ReLU(inplace=True))
    (formula,) = assert_like_eager(model, leaf(3, 6, 2, 2), then="aot_eager").formulas
    assert "relu(norm(x1" in formula


def test_dropout_leaves_only_its_mask_outside() -> None:
    def function(x: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        total = h + F.dropout(x + 1, 0.25)
        return F.layer_norm(total, (64,)), total

    x, h = torch.rand(64, 64, requires_grad=True), torch.zeros(64, 64)
    with watching() as seen:
        y, total = compiled(function)(x, h)
    assert seen.calls == ["rand", "gt", "evaluate"]
    kept = total != 0
    assert 0.7 < kept.float().mean() < 0.8
    torch.testing.assert_close(total, (x + 1) * kept / 0.75)
    torch.testing.assert_close(y, F.layer_norm(total, (64,)))
    torch.testing.assert_close(torch.autograd.grad(total.sum(), x)[0], kept / 0.75)


def test_a_graph_with_nothing_taken_keeps_its_calls() -> None:
    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.Dropout(), nn.BatchNorm2d(8, affine=False), nn.Conv2d(8, 4, 1))
    seen = assert_like_eager(model, leaf(2, 3, 4, 4), options={})
    assert seen.report.declined == [("2", "is not on an NVIDIA GPU")]
    assert seen.calls == ["conv2d", "dropout", "add_", "batch_norm", "conv2d"]


def test_the_matcher_reads_a_graph_of_atens_operators() -> None:
    with FakeTensorMode():
        x, gate = torch.empty(2, 8, 3, dtype=torch.bfloat16), torch.empty(8, 1)
        graph: fx.Graph = make_fx(lambda x, gate: rms(x.float().mT).mT * F.silu(gate))(x, gate).graph
        (match,) = Matcher(graph)
    assert (match.text, match.shape, match.axes) == ("y1 = (rms(x1, 1e-6) * silu(p1)) as f32", (2, 8, 3), (1,))
    assert [port.node for port in match.inputs.values()] == graph.find_nodes(op="placeholder")
