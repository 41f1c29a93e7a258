"""The ways in which models spell rotary embeddings and quantization to int8."""

from collections.abc import Callable

import pytest
import torch
from backend_runs import assert_like_eager, compiled, leaf, rms, watching
from torch import Tensor

Rotary = Callable[[Tensor, Tensor, Tensor], Tensor]


def by_halves(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return torch.cat((a * cos - b * sin, b * cos + a * sin), dim=-1)


def backwards(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return torch.cat([x[..., :8] * cos + sin * x[..., 8:], x[..., :8].mul(-sin) + x[..., 8:] * cos], 3)


def by_pairs(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    pairs = x.float().reshape(*x.shape[:-1], -1, 2)
    turned = [pairs[..., 0] * cos - pairs[..., 1] * sin, pairs[..., 1] * cos + pairs[..., 0] * sin]
    return torch.stack(turned, -1).flatten(3).type_as(x)


def by_strides(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x[..., ::2], x[..., 1::2]
    return torch.stack((a * cos - b * sin, a * sin + b * cos), -1).flatten(-2)


def by_assignment(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.unflatten(-1, (-1, 2)).unbind(-1)
    y = torch.empty_like(x)
    y[..., 0::2] = a * cos - b * sin
    y[..., 1::2] = a * sin + b * cos
    return y


def as_complex(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    z = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(z * torch.complex(cos, sin)).flatten(3)


def by_matrices(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    m = torch.stack([cos, -sin, sin, cos], -1).unflatten(-1, (2, 2))
    pairs = x.reshape(*x.shape[:-1], -1, 1, 2)
    return (m[..., 0] * pairs[..., 0] + m[..., 1] * pairs[..., 1]).reshape(x.shape)


def unbound_halves(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.reshape(*x.shape[:-1], 2, -1).unbind(-2)
    return x.float() * cos.repeat(1, 1, 2) + torch.cat([-b, a], -1).float() * sin.repeat(1, 1, 2)


ROTARIES = [by_halves, backwards, by_pairs, by_strides, by_assignment, as_complex, by_matrices, unbound_halves]


def arguments() -> tuple[Tensor, ...]:
    return leaf(2, 5, 3, 16), leaf(5, 1, 8), leaf(5, 1, 8)


@pytest.mark.parametrize("rotary", ROTARIES)
def test_a_rotation_joins_the_formula(rotary: Rotary) -> None:
    (formula,) = assert_like_eager(lambda x, *tables: rotary(rms(x), *tables), *arguments()).formulas
    assert "rotate" in formula and "y2" not in formula


@pytest.mark.parametrize("rotary", ROTARIES)
def test_a_rotation_with_no_norm_keeps_its_calls(rotary: Rotary) -> None:
    def twice(x: Tensor, *tables: Tensor) -> Tensor:
        return rotary(rotary(x, *tables), *tables)

    graphs: list[torch.fx.GraphModule] = []
    torch.compile(twice, backend=lambda graph, _: graphs.append(graph) or graph)(*arguments())
    seen = assert_like_eager(twice, *arguments())
    before, after = (sorted(str(node.target) for node in each[0].graph.nodes) for each in (graphs, seen.graphs))
    assert sorted(name.replace("type_as", "to") for name in before) == after


def test_queries_and_keys_share_their_tables_and_one_call() -> None:
    def function(qk: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        q, k = (by_halves(rms(heads), cos, sin) for heads in (qk[:, :, :2], qk[:, :, 2:]))
        return q.cumsum(1) + k.cumsum(1)

    seen = assert_like_eager(function, *(tensor.detach() for tensor in arguments()), then="aot_eager")
    assert (seen.calls.count("evaluate"), seen.calls.count("where")) == (1, 3)


def test_a_rotation_keeps_its_sizes_dynamic() -> None:
    def function(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return by_halves(rms(x).transpose(1, 2), cos, sin)

    with watching("aot_eager") as seen:
        ours = compiled(function)
        for length in 5, 6, 7:
            tensors = torch.randn(2, length, 3, 16), *torch.randn(2, length, 8)
            torch.testing.assert_close(ours(*tensors), function(*tensors))
    assert ["rotate" in formula for formula in seen.formulas] == [True, True]


def mixes_two_tensors(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x[..., :8], x.flip(0)[..., 8:]
    return torch.cat((a * cos - b * sin, b * cos + a * sin), -1)


def joins_pairs_as_halves(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x[..., ::2], x[..., 1::2]
    return torch.cat((a * cos - b * sin, b * cos + a * sin), -1)


def joins_unbound_pairs_as_halves(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.unflatten(-1, (-1, 2)).unbind(-1)
    return torch.cat((a * cos - b * sin, b * cos + a * sin), -1)


def joins_halves_as_pairs(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b, cos, sin = x[..., :8, None], x[..., 8:, None], cos[..., None], sin[..., None]
    return torch.cat((a * cos - b * sin, b * cos + a * sin), -1)


def joins_another_axis(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return torch.cat((a * cos - b * sin, b * cos + a * sin), 2)


def shares_a_product(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return torch.cat(((shared := a * cos) - b * sin, b * cos + a * sin), -1) + shared.sum()


def changes_a_table(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    first = a * cos - b * sin
    cos[0] += 1
    return torch.cat((first, b * cos + a * sin), -1)


def scales_a_term(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return torch.cat((torch.sub(a * cos, b * sin, alpha=2), b * cos + a * sin), -1)


@pytest.mark.parametrize(
    "function",
    [
        *(mixes_two_tensors, joins_pairs_as_halves, joins_unbound_pairs_as_halves, joins_halves_as_pairs),
        *(joins_another_axis, shares_a_product, changes_a_table, scales_a_term),
    ],
)
def test_what_only_resembles_a_rotation_is_left(function: Rotary) -> None:
    tensors = (tensor.detach() for tensor in arguments())
    assert assert_like_eager(lambda x, *tables: function(rms(x), *tables), *tensors).formulas == [
        "y1 = rms(x1, 1e-6) as f32"
    ]


CUTS = {
    "chunk": lambda x: x.chunk(2, -1),
    "strides": lambda x: (x[..., ::2], x[..., 1::2]),
    "pairs": lambda x: x.unflatten(-1, (-1, 2)).unbind(-1),
    "chunked pairs": lambda x: x.unflatten(-1, (-1, 2)).chunk(2, -1),
    "halves": lambda x: x.unflatten(-1, (2, -1)).unbind(-2),
    "halves with an axis": lambda x: (x[..., :4, None], x[..., 4:, None]),
    "strides with an axis": lambda x: (x[..., None, ::2], x[..., None, 1::2]),
}


@pytest.mark.parametrize("join", [torch.cat, torch.stack])
@pytest.mark.parametrize("cut", CUTS)
def test_every_cut_goes_with_every_join(cut: str, join: Callable[..., Tensor]) -> None:
    def function(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        a, b = CUTS[cut](rms(x))
        return join((a * cos - b * sin, b * cos + a * sin), -1)

    x = leaf(3, 8)
    assert assert_like_eager(function, x, *(leaf(*half.shape) for half in CUTS[cut](x))).formulas


@pytest.mark.parametrize(
    "function",
    [
        lambda p, m: torch.stack((p[0] * m[0, 0] - p[1] * m[0, 1], p[0] * m[0, 1] + p[1] * m[0, 0])),
        lambda p, m: m[:, 0] * p[:1] + m[:, 1] * p[1:],
        lambda p, m: torch.view_as_real(torch.view_as_complex(p) * torch.view_as_complex(m[0])),
    ],
)
def test_the_rotation_of_one_point_is_left(function: Callable[..., Tensor]) -> None:
    assert not assert_like_eager(function, leaf(2), leaf(2, 2)).formulas


def test_complex_tables_make_no_rotation_of_halves() -> None:
    def function(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        a, b = rms(x).chunk(2, -1)
        cos, sin = torch.view_as_complex(cos), torch.view_as_complex(sin)
        return torch.view_as_real(torch.cat((a * cos - b * sin, b * cos + a * sin), -1))

    assert assert_like_eager(function, torch.randn(3, 3, 4), torch.randn(3, 1, 2), torch.randn(3, 1, 2)).formulas


def largest(y: Tensor) -> Tensor:
    return y.abs().amax(-1, keepdim=True)


def rounds_in_sight(y: Tensor) -> Tensor:
    scaled = y * 20
    first = scaled[0]
    return scaled.round_().clamp(-127, 127).to(torch.int8) + first


def rounds_early(y: Tensor) -> Tensor:
    rounded, doubled = (y * 90).round(), y * 2
    return rounded.clamp(-128, 127).to(torch.int8) + (doubled > 9)


# A function of the normalized values, and whether a formula can cast as it does.
QUANTIZERS = {
    "by rows": (lambda y: (y / (largest(y).clamp(min=1e-5) / 127)).round().clamp(-128, 127).to(torch.int8), True),
    "by a reciprocal": (lambda y: torch.round(y * (127 / largest(y))).to(torch.int8), True),
    "by blocks": (lambda y: ((b := y.view(5, 2, 32)) / (largest(b) / 127 + 1e-8)).round().to(torch.int8), True),
    "in place": (lambda y: (y * 90).round_().clamp_(-127, 127).to(torch.int8), True),
    "clamped first": (lambda y: (y * 90).clamp(-127, 127).round().to(torch.int8), True),
    "to four bits": (lambda y: (y * 5).round().clamp(-8, 7).to(torch.int8), True),
    "down to -128": (lambda y: (y * 90).round().clamp(-128, 127).to(torch.int8), False),
    "by a smaller scale": (lambda y: (y / (largest(y) / 128)).round().clamp(-128, 127).to(torch.int8), False),
    "by another's scale": (lambda y: (y / (largest(y * 0.5) / 127)).round().clamp(-128, 127).to(torch.int8), False),
    "truncated": (lambda y: (y * 20).clamp(-127, 127).to(torch.int8), False),
    "clamped to fractions": (lambda y: (y * 5).round().clamp(-3.7, 3.7).to(torch.int8), False),
    "not cast": (lambda y: (y * 20).round().clamp(-127, 127), False),
    "rounded early": (rounds_early, False),
    "rounded in sight": (rounds_in_sight, False),
}


@pytest.mark.parametrize("name", QUANTIZERS)
def test_int8_is_taken_where_a_formulas_cast_gives_the_same(name: str) -> None:
    quantize, is_taken = QUANTIZERS[name]
    torch.manual_seed(0)
    seen = assert_like_eager(lambda x: quantize(rms(x)), torch.randn(5, 64), error=0)
    assert ("as i8" in seen.formulas[0]) == is_taken
    assert not is_taken or seen.calls == ["evaluate"]


def test_arithmetic_in_int8_stays_outside() -> None:
    seen = assert_like_eager(lambda x: (rms(x) * 90).round().clamp(-127, 127).to(torch.int8) * 3, torch.randn(5, 64))
    assert seen.calls == ["evaluate", "mul"]
