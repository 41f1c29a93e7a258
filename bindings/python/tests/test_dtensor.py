"""Norms, formulas and parallel models on DTensors, against the same on whole tensors."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import exact
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks import Run, Work, compiled, device, mesh, on_both, on_gloo, random, watched
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.experimental import implicit_replication
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module
from torch.testing import assert_close

import mvnorm.torch as mvn
from mvnorm import Error

R, P = Replicate(), Partial()
# Four ranks get 2, 2, 1 and 0 of these.
UNEVEN = 5


def placed(whole: Tensor, *placements: Placement) -> DTensor:
    on = mesh(len(placements))
    if placements == (P,):
        return DTensor.from_local(whole / on.size(), on, placements)
    local = distribute_tensor(whole, on, placements, src_data_rank=None).to_local()
    return DTensor.from_local(local, on, placements, shape=whole.shape, stride=whole.stride())


def listed(results: Any) -> list[Any]:
    return [*results.values()] if isinstance(results, dict) else [*results] if isinstance(results, tuple) else [results]


def compare(
    ours: Callable[..., Any], reference: Callable[..., Any], *inputs: DTensor
) -> tuple[list[tuple[Placement, ...]], Work]:
    """Compares the results and then the gradients, and returns the placements of all those."""
    wholes = [tensor.full_tensor().requires_grad_() for tensor in inputs]
    want, inputs = listed(reference(*wholes)), [tensor.requires_grad_() for tensor in inputs]
    seeds = [random(*result.shape, dtype=result.dtype) for result in want]

    def run() -> list[DTensor]:
        results = listed(ours(*inputs))
        sharded_seeds = [placed(seed, *result.placements) for seed, result in zip(seeds, results, strict=True)]
        return [*results, *torch.autograd.grad(results, inputs, sharded_seeds)]

    # A call that is watched goes through the operators, and any other round them.
    with watched() as work:
        seen = run()
    got = run()
    for result, twin, whole in zip(got, seen, [*want, *torch.autograd.grad(want, wholes, seeds)], strict=True):
        assert result.placements == twin.placements and torch.equal(result.to_local(), twin.to_local())
        assert result.to_local().dtype == result.dtype == whole.dtype
        exact.assert_near(result.full_tensor(), whole)
    return [result.placements for result in got], work


def of_one(*placements: Placement) -> list[tuple[Placement, ...]]:
    return [(placement,) for placement in placements]


def layer_norms(function: Any) -> Callable[..., Tensor]:
    return lambda x, weight, bias: function(x, weight.shape, weight, bias)


def whole_sets() -> None:
    x, weight, bias = random(3, UNEVEN, 8), random(8), random(8)
    for ours, theirs, inputs in [
        (layer_norms(mvn.layer_norm), layer_norms(F.layer_norm), (weight, bias)),
        (lambda x, w: mvn.rms_norm(x, [8], w), lambda x, w: F.rms_norm(x, [8], w), (weight,)),
    ]:
        placements, work = compare(ours, theirs, placed(x, Shard(1)), *[placed(tensor, R) for tensor in inputs])
        work.assert_is_mvns("normalize", "normalize_backward")
        assert placements == of_one(Shard(1), Shard(1), *[P] * len(inputs))
        assert not work.sent


@on_both
def test_whole_sets_need_no_collective(run: Run) -> None:
    run(whole_sets)


def with_residual(x: Tensor, residual: Tensor) -> Any:
    return mvn.normalize(x, residual=residual)


def unusual_shards() -> None:
    """An axis of one element, and the strided shards that a view makes."""
    norm, weight = layer_norms(mvn.layer_norm), placed(random(8), R)
    added = formula("sum = (x + h) as f32; y = rms(sum)", "x h")
    x = placed(random(1, 4, 8), Shard(0))
    placements, work = compare(norm, layer_norms(F.layer_norm), x, weight, placed(random(8), R))
    assert placements[:3] == of_one(Shard(0), Shard(0), P) and not work.sent
    assert compare(GATED, GATED, x, *[placed(random(1, 1, 8), R) for _ in range(2)], weight)[0][0] == (Shard(0),)
    compare(with_residual, with_residual, placed(random(4, 1, 8), Shard(1)), placed(random(1, 8), R))
    # In the whole call h has all the elements, and on a rank that has none it is broadcast.
    compare(added, added, placed(random(1, 8, dtype=torch.float16), Shard(0)), placed(random(8), R))

    whole, residual, dy = random(3, 16, 8)
    try:
        x = placed(whole.view(2, 8, 8), Shard(1)).flatten(0, 1).requires_grad_()
    except RuntimeError:
        # Older versions of PyTorch have no such view.
        return
    want = F.layer_norm(whole.requires_grad_() + residual, [8])
    wanted = want, *torch.autograd.grad(want, whole, dy)
    for call in with_residual, formula("y = norm(x + h)", "x h"):
        with watched() as work:
            y = listed(call(x, placed(residual, R)))[0]
            got = y, *torch.autograd.grad(y, x, placed(dy, R))
        assert not work.sent and all(result.placements == x.placements for result in got)
        assert (x + y).placements == (x + x).placements
        assert_close([result.full_tensor() for result in got], wanted)


@on_both
def test_unusual_shards_stay_where_they_are(run: Run) -> None:
    run(unusual_shards)


def cut_sets() -> None:
    x, weight = placed(random(3, UNEVEN), Shard(1)), random(UNEVEN)
    inputs = x, placed(weight, Shard(0)), placed(weight + 1, R)
    placements, work = compare(layer_norms(mvn.layer_norm), layer_norms(F.layer_norm), *inputs)
    work.assert_is_mvns("moments", "merge_moments", "normalize", "evaluate_backward")
    assert placements == of_one(Shard(1), Shard(1), Shard(0), Shard(0))
    assert work.sent == [3 * 24, 3 * 16]
    assert_close(mvn.moments(x).full_tensor(), mvn.moments(x.full_tensor()))


@on_both
def test_cut_sets_exchange_their_moments_and_sums(run: Run) -> None:
    run(cut_sets)


def images(groups: int, given: Sequence[Placement], kept: Sequence[Placement]) -> None:
    x = random(3, 12, UNEVEN, 3).contiguous(memory_format=torch.channels_last)
    inputs = placed(x, *given), *[placed(random(12), *[R] * len(given)) for _ in range(2)]

    def ours(x: DTensor, weight: DTensor, bias: DTensor) -> DTensor:
        y = mvn.group_norm(x, groups, weight, bias)
        assert all(tensor.is_contiguous(memory_format=torch.channels_last) for tensor in (y, y.to_local()))
        return y

    placements, work = compare(
        ours, lambda x, w, b: exact.normalize(x, groups=groups, scale=w, bias=b).float(), *inputs
    )
    work.assert_is_mvns("normalize")
    assert placements[0] == placements[1] == tuple(kept)


@pytest.mark.parametrize(
    ("groups", "given", "kept"),
    [
        (4, [Shard(1)], [Shard(1)]),
        (3, [Shard(1)], [R]),
        (3, [P], [R]),
        (3, [Shard(0), Shard(2)], [Shard(0), Shard(2)]),
        (3, [Shard(3), Shard(2)], [Shard(3), Shard(2)]),
        (2, [Shard(2), Shard(1)], [Shard(2), Shard(1)]),
        (2, [Shard(1), Shard(1)], [Shard(1), R]),
    ],
    ids=str,
)
def test_group_norm(groups: int, given: list[Placement], kept: list[Placement]) -> None:
    on_gloo(images, groups, given, kept)


def fused() -> None:
    def call(x: Tensor, residual: Tensor, scale: Tensor, **options: Any) -> Any:
        return mvn.normalize(x, residual=residual, scale=scale, activation="silu", **options)

    x, residual, scale = random(2, 8, 12), random(2, 8, 12), random(2, 1, 12)
    for axis, options, kept in (1, {}, Shard(1)), (2, {}, Shard(2)), (2, {"sum_dtype": torch.float16}, R):
        inputs = placed(x, P), placed(residual, Shard(axis)), placed(scale, R)
        placements, _ = compare(partial(call, **options), partial(call, **options), *inputs)
        assert placements[:2] == of_one(kept, kept)

    halves = torch.stack([mvn.moments(half) for half in x.chunk(2, -1)])
    moments = mvn.merge_moments(placed(halves, Shard(2)))
    assert moments.placements == (Shard(1),)
    for placement in Shard(1), Shard(2):
        assert_close(mvn.normalize(placed(x, placement), moments=moments).full_tensor(), F.layer_norm(x, [12]))
        quantized = mvn.normalize(placed(x, placement), out_dtype=torch.int8)
        assert_close([tensor.full_tensor() for tensor in quantized], mvn.normalize(x, out_dtype=torch.int8))


@on_both
def test_fused_forms(run: Run) -> None:
    run(fused)


def second_derivatives() -> None:
    def penalty(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda x, weight: torch.autograd.grad(function(x, weight).sin().sum(), x, create_graph=True)[0]

    rows, grouped = penalty(lambda x, w: mvn.rms_norm(x, [8], w)), penalty(lambda x, w: mvn.group_norm(x, 4, w))
    rotated = penalty(lambda *inputs: formula("let n = rms(x) * w; y = n + rotate(n, 2)", "x w")(*inputs)["y"])
    for call, shape, axis in [
        (rows, (UNEVEN, 8), 0),
        (rows, (4, 8), 1),
        (rotated, (UNEVEN, 8), 1),
        (grouped, (2, 8, UNEVEN, 3), 1),
        (grouped, (2, 8, UNEVEN, 3), 2),
    ]:
        compare(call, call, placed(random(*shape), Shard(axis)), placed(random(8), R))


def test_second_derivatives() -> None:
    on_gloo(second_derivatives)


def formula(text: str, names: str, **sets: Any) -> Callable[..., Any]:
    return lambda *tensors: mvn.evaluate(text, dict(zip(names.split(), tensors, strict=True)), **sets)


GATED = formula("sum = h + gate * x; y = rms(sum) * weight; m = mean(sum)", "x h gate weight")


def gated_inputs(axis: int) -> list[DTensor]:
    x, h = (placed(random(2, UNEVEN, 8), placement) for placement in (Shard(axis), R))
    return [x, h, placed(random(2, 1, 8), R), placed(random(8), R)]


def formulas() -> None:
    placements, work = compare(GATED, GATED, *gated_inputs(1))
    work.assert_is_mvns("evaluate", "evaluate_backward")
    assert placements == of_one(*[Shard(1)] * 5, P, P)
    assert not work.sent
    assert compare(GATED, GATED, *gated_inputs(2))[0] == of_one(*[R] * 7)

    grouped = formula("y = silu(norm(x + time) * weight); v = var(x)", "x time weight", groups=4)
    inputs = [random(3, 8, 2, 3), random(3, 8, 1, 1), random(8)]
    inputs = [placed(inputs[0], Shard(0), Shard(1)), *[placed(tensor, R, R) for tensor in inputs[1:]]]
    assert compare(grouped, grouped, *inputs)[0] == [(Shard(0), Shard(1))] * 4 + [(P, Shard(0))]

    # On a rank with one row the weight would have the whole shape, and give y its type.
    weighted = formula("y = weight * rms(x)", "weight x")
    compare(weighted, weighted, placed(random(1, 8), R), placed(random(UNEVEN, 8, dtype=torch.float16), Shard(0)))

    # There it would also be cheaper to read the sum than the input that is broadcast, and the sum is not kept.
    added = formula("sum = (x + h) as f32; y = rms(sum)", "x h")
    compare(added, added, placed(random(UNEVEN, 8, dtype=torch.float16), Shard(0)), placed(random(1, 8), R))

    x = placed(whole := random(UNEVEN, 8), Shard(0))
    m = mvn.evaluate("y = norm(x); m = mean(x)", {"x": x}, out={"y": x})["m"]
    assert_close([x.full_tensor(), m.full_tensor()], [exact.normalize(whole).float(), whole.mean(1, True)])

    text = "let n = rms(x); scales = amax(n) / 127; q = (n / scales) as i8"
    for given in P, Shard(1):
        got = mvn.evaluate(text, {"x": placed(whole, given)}, out={"scales": placed(random(UNEVEN, 1), Shard(0))})
        assert got["q"].placements == (R,)
        assert_close([tensor.full_tensor() for tensor in got.values()], listed(mvn.evaluate(text, {"x": whole})))
    with pytest.raises(Error, match="scales is Partial"):
        mvn.evaluate(text, {"x": x}, out={"scales": placed(random(UNEVEN, 1), P)})


@on_both
def test_formulas(run: Run) -> None:
    run(formulas)


def refused_gradients() -> None:
    """One rank has a seed that is not zero, and another has an empty one."""
    x, seed = placed(random(UNEVEN, 8), Shard(0)).requires_grad_(), torch.eye(UNEVEN, 1, device=device())
    call = formula("y = rms(x); a = amax(y)", "x")
    with pytest.raises(Error, match="`amax` has no gradient"):
        call(x)["a"].backward(placed(seed, Shard(0)))
    # As a compiler passes it for an output that the loss does not use.
    dy = placed(random(UNEVEN, 8), Shard(0))
    with_zeros = torch.autograd.grad(listed(call(x)), x, [dy, placed(seed * 0, Shard(0))])
    assert_close(with_zeros[0].full_tensor(), torch.autograd.grad(call(x)["y"], x, dy)[0].full_tensor())


@on_both
def test_all_ranks_refuse_a_gradient_or_none_does(run: Run) -> None:
    run(refused_gradients)


def compiled_calls() -> None:
    module = mvn.RMSNorm(8, elementwise_affine=False)

    def calls(*inputs: Tensor) -> tuple[Tensor, ...]:
        y = GATED(*inputs)["y"]
        return module(y), mvn.group_norm(y.mT, 2, inputs[-1]).mT

    inputs = [tensor.requires_grad_() for tensor in gated_inputs(1)]
    wholes = [tensor.detach().full_tensor().requires_grad_() for tensor in inputs]
    got, want = compiled(calls, work := Work())(*inputs), calls(*wholes)
    seeds = [random(*result.shape) for result in want]
    got += torch.autograd.grad(got, inputs, [placed(seed, Shard(1)) for seed in seeds])
    for result, whole in zip(got, want + torch.autograd.grad(want, wholes, seeds), strict=True):
        exact.assert_near(result.full_tensor(), whole)
    work.assert_is_mvns("evaluate", "evaluate_backward", "normalize", "normalize_backward", "moments")
    assert work.sent == [2 * 2 * 24, 2 * 2 * 16]


@on_both
def test_compiled(run: Run) -> None:
    run(compiled_calls)


class OwnNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.1))


def traced_module() -> None:
    """Patched after its weight became a DTensor, with its sets whole and then cut."""
    original = OwnNorm(8, device=device())
    original.weight = nn.Parameter(random(8))
    x, dy = random(2, 4, 6, 8)
    want = original(x.requires_grad_())
    wanted = want, *torch.autograd.grad(want, (x, original.weight), dy)
    for cut, weights in (Shard(1), Replicate()), (Shard(2), Shard(0)):
        norm, shards = copy.deepcopy(original), placed(x.detach(), cut).requires_grad_()
        norm.weight = nn.Parameter(placed(original.weight.detach(), weights))
        assert mvn.patch(norm).swapped
        got = norm(shards)
        assert got.grad_fn.name() == "MvnormBackward" and got.placements == (cut,)
        results = got, *torch.autograd.grad(got, (shards, norm.weight), placed(dy, cut))
        for result, whole in zip(results, wanted, strict=True):
            exact.assert_near(result.full_tensor(), whole)


@on_both
def test_a_module_with_code_of_its_own(run: Run) -> None:
    run(traced_module)


def parallel_model() -> None:
    """The last norm has ordinary weights, and an input whose collective has not ended."""
    layers = [nn.LayerNorm(8), nn.Linear(8, 12), nn.RMSNorm(12), nn.Linear(12, 8), nn.RMSNorm(8)]
    original = nn.Sequential(*layers).to(device())
    model, (outer, inner) = copy.deepcopy(original), (mesh(2)[name] for name in ("outer", "inner"))
    assert len(mvn.patch(model).swapped) == 3
    plan = {
        "0": SequenceParallel(),
        "1": ColwiseParallel(input_layouts=Shard(1), use_local_output=False),
        "3": RowwiseParallel(),
    }
    parallelize_module(model, inner, plan)
    model[2].weight = nn.Parameter(distribute_tensor(model[2].weight, inner, [Shard(0)]))
    fully_shard(model, mesh=outer)

    x, target = both = random(2, 4, 6, 8)
    own_x, own_target = both.chunk(outer.size(), 1)[outer.get_local_rank()]
    F.mse_loss(original(x), target).backward()

    def step() -> None:
        F.mse_loss(model(own_x.chunk(inner.size(), 1)[inner.get_local_rank()]), own_target).backward()

    with watched() as work:
        step()
    work.assert_is_mvns("normalize", "normalize_backward", "moments")
    assert work.operators.count("mvnorm::normalize") == 3
    step()
    for ours, theirs in zip(model.parameters(), original.parameters(), strict=True):
        exact.assert_near(ours.grad.full_tensor(), 2 * theirs.grad)


@on_both
def test_a_model_with_sequence_and_tensor_parallelism_and_fsdp(run: Run) -> None:
    run(parallel_model)


def oddities() -> None:
    whole, weight = random(8, 4), random(4)
    x = placed(whole, Shard(0))
    with pytest.raises(Error, match=r"shape \[4\] is not a DTensor"):
        mvn.layer_norm(x, [4], weight)
    with implicit_replication():
        assert_close(mvn.layer_norm(x, [4], weight).full_tensor(), F.layer_norm(whole, [4], weight))
        for channels, cut in (4, Shard(0)), (1, Shard(1)):
            ours, theirs, batch = mvn.BatchNorm1d(channels), nn.BatchNorm1d(channels), random(8, channels, 3)
            assert_close(ours(placed(batch, cut)).full_tensor(), theirs(batch))
            assert_close(ours.state_dict(), theirs.state_dict())
    for step in mvn.normalize, mvn.moments:
        with pytest.raises(Error, match="4 groups do not divide 10 channels"):
            step(placed(random(2, 10, 3), Shard(1)), groups=4)
    with pytest.raises(Error, match="two meshes"):
        mvn.layer_norm(x, [4], placed(weight, R, R))
    with pytest.raises(Error, match=r"shape \[7, 4\] does not broadcast"):
        mvn.normalize(x, residual=placed(whole[:7], Shard(0)))
    with pytest.raises(Error, match=r"pass a DTensor to mvnorm\.torch\.normalize"):
        mvn.distributed.normalize(x)

    y = mvn.layer_norm(distribute_tensor(whole, DeviceMesh("cpu", [0, 2]), [Shard(0)], src_data_rank=None), [4])
    assert y.shape == whole.shape
    rank = dist.get_rank()
    assert_close(y.to_local(), torch.empty(0) if rank % 2 else F.layer_norm(whole, [4]).chunk(2)[rank // 2])


def test_mistakes_and_ranks_outside_the_mesh() -> None:
    on_gloo(oddities)
