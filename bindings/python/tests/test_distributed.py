"""`distributed.normalize` against the unsharded result in f64, and data-parallel training."""

import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import exact
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks import RANKS, Run, Work, compiled, device, on_both, on_gloo, on_nccl, random, watched
from torch import Tensor, nn
from torch.testing import assert_close

import mvnorm.torch
from mvnorm.torch import distributed

STRIPS = [7, 0, 4, 1]
COLUMNS = [40, 23, 1, 0]
PAIR = [0, 2]


def part(whole: Tensor, sizes: list[int], axis: int) -> Tensor:
    """This rank's, of a tensor that runs along the axis."""
    is_cut = whole.dim() >= -axis and whole.shape[axis] == sum(sizes) and dist.get_world_size() > 1
    return whole.split(sizes, axis)[dist.get_rank()] if is_cut else whole


def image() -> dict[str, Tensor]:
    """Far from zero, and brighter towards the bottom, so that no strip's own statistics would do."""
    x = random(2, 6, sum(STRIPS), 5) + 1e5 + torch.arange(sum(STRIPS), device=device())[:, None]
    return {"x": x.contiguous(memory_format=torch.channels_last), "scale": random(6), "bias": random(6)}


def tokens(dtype: torch.dtype = torch.float32) -> dict[str, Tensor]:
    width = sum(COLUMNS)
    x = (random(2, 5, width) + torch.arange(width, device=device()) / 8).to(dtype)
    return {"x": x, "scale": random(width), "bias": random(2, 1, width)}


def assert_follows_the_whole(
    tensors: dict[str, Tensor], sizes: list[int], axis: int, options: dict[str, Any], ours: Any = distributed.normalize
) -> tuple[Tensor, ...]:
    """A part is held to its whole's bound, since a few elements may cancel."""
    wholes = {name: tensor.double().requires_grad_() for name, tensor in tensors.items()}
    parts = {name: part(tensor, sizes, axis).detach().requires_grad_() for name, tensor in tensors.items()}
    want, got = (
        r if isinstance(r, tuple) else (r,) for r in (exact.normalize(**wholes, **options), ours(**parts, **options))
    )
    seeds = [(random(*whole.shape) + 1).to(own.dtype) for whole, own in zip(want, got, strict=True)]
    want += torch.autograd.grad(want, [*wholes.values()], seeds)
    got += torch.autograd.grad(got, [*parts.values()], [part(seed, sizes, axis) for seed in seeds])
    for own, whole in zip(got, want, strict=True):
        joined = torch.zeros_like(whole)
        assert own.shape == part(joined, sizes, axis).shape
        part(joined, sizes, axis).copy_(own.detach())
        dist.all_reduce(joined := joined.contiguous())
        exact.assert_near(joined, whole, exact.ERRORS[own.dtype])
    return got


def strips() -> None:
    y, dx, *_ = assert_follows_the_whole(image(), STRIPS, -2, {"groups": 3, "activation": "silu"})
    assert all(tensor.is_contiguous(memory_format=torch.channels_last) for tensor in (y, dx) if tensor.numel())

    def channels_at_the_end(x: Tensor, **others: Any) -> Tensor:
        return distributed.normalize(x.movedim(1, -1), channel_axis=-1, **others).movedim(-1, 1)

    assert_follows_the_whole(image(), STRIPS, -2, {"groups": 2}, channels_at_the_end)
    assert_follows_the_whole({"x": image()["x"]}, STRIPS, -2, {"axes": [0, 2]})


@on_both
def test_an_image_in_uneven_strips(run: Run) -> None:
    run(strips)


def columns(options: dict[str, Any], dtype: torch.dtype) -> None:
    assert_follows_the_whole(tokens(dtype), COLUMNS, -1, options)


@on_both
@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ({"mean": False, "eps": 1e-6, "scale_offset": 1.0}, torch.bfloat16),
        ({"variance": False, "activation": "relu"}, torch.float16),
        ({"eps_outside": True, "eps": 0.5, "activation": "elu", "alpha": 0.3}, torch.float32),
        ({"mean": False, "variance": False, "activation": "tanh"}, torch.float32),
    ],
    ids=["rms", "no-variance", "eps-outside", "no-statistics"],
)
def test_columns(run: Run, options: dict[str, Any], dtype: torch.dtype) -> None:
    run(columns, options, dtype)


def residuals() -> None:
    # Eighths add up exactly in every type.
    x, residual = ((random(2, 5, sum(COLUMNS)) * 8).round() / 8 for _ in range(2))
    for pair in (x, residual), (x, residual.bfloat16()), (x.half(), residual[0]):
        assert_follows_the_whole(tokens() | dict(zip(("x", "residual"), pair, strict=True)), COLUMNS, -1, {})


@on_both
def test_residuals(run: Run) -> None:
    run(residuals)


def like_one_rank() -> None:
    """What the exact reference lacks: rounding before the scale, and the slope of a constant set with ε outside."""
    x, scale, dy = tokens(torch.bfloat16)["x"], random(sum(COLUMNS)), random(2, 5, sum(COLUMNS))
    x[0, 0] = 3
    options = {"round_before_scale": True, "eps_outside": True, "eps": 0.5, "out_dtype": torch.float32}
    found = []
    for function, share in (
        (mvnorm.torch.normalize, lambda t: t),
        (distributed.normalize, lambda t: part(t, COLUMNS, -1)),
    ):
        leaves = [share(tensor).detach().requires_grad_() for tensor in (x, scale)]
        found.append(torch.autograd.grad(function(leaves[0], scale=leaves[1], **options), leaves, share(dy)))
    for whole, own in zip(*found, strict=True):
        assert_close(own, part(whole, COLUMNS, -1))


@on_both
def test_rounding_and_constant_sets(run: Run) -> None:
    run(like_one_rank)


def exchanges() -> None:
    x, scale, _ = (part(tensor, COLUMNS, -1) for tensor in tokens().values())
    for leaf, sent in (scale, []), (x, [2 * 5 * 16]):
        leaf.requires_grad_()
        y = distributed.normalize(x, scale=scale)
        with watched() as work:
            y.sum().backward()
        work.assert_is_mvns("evaluate_backward")
        assert work.sent == sent


@on_both
def test_the_backward_pass_exchanges_two_sums_for_each_set_and_only_for_dx(run: Run) -> None:
    run(exchanges)


def compiled_strips() -> None:
    # Symbolic sizes are slow to trace, so only one rank has them.
    ours = compiled(lambda **call: distributed.normalize(**call), work := Work(), dynamic=dist.get_rank() == 0)
    assert_follows_the_whole(image(), STRIPS, -2, {"groups": 3, "activation": "silu"}, ours)
    work.assert_is_mvns("normalize_shard", "evaluate_backward")
    # The graphs hold every collective: the check's, the moments' and the sums'.
    assert len(work.sent) == 3


@on_both
def test_compiled(run: Run) -> None:
    run(compiled_strips)


def with_inductor(cache: str) -> None:
    """Inductor orders independent calls by the sizes of their buffers, and drops those whose results are empty.

    Products of matrices need no C++ compiler.
    """
    group, rank = dist.new_group(PAIR), dist.get_rank()
    if rank not in PAIR:
        return

    def calls(q: Tensor, k: Tensor, v: Tensor, weights: list[Tensor]) -> list[Tensor]:
        q, k, v = (distributed.normalize(x, process_group=group) for x in (q, k, v))
        return [q @ weights[0], k @ weights[1], weights[2] @ v]

    widths = (33, 32, 8) if rank == PAIR[0] else (32, 32, 0)
    shards = [random(64, width) * (index + 1) + rank for index, width in enumerate(widths)]
    weights = [random(widths[0], 8), random(widths[1], 8), random(8, 64)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", cache)
        assert_close(torch.compile(calls, fullgraph=True)(*shards, weights), calls(*shards, weights))


def test_inductor_keeps_ranks_with_uneven_and_empty_shards_in_step(tmp_path: Path) -> None:
    on_gloo(with_inductor, str(tmp_path))


def pair() -> None:
    group, x, rank = dist.new_group(PAIR), tokens()["x"].requires_grad_(), dist.get_rank()
    if rank not in PAIR:
        with pytest.raises(mvnorm.Error, match=f"rank {rank} is not in process_group"):
            distributed.normalize(x, process_group=group)
        return
    want, dy, half = F.layer_norm(x, x.shape[-1:]), torch.randn_like(x), lambda t: t.chunk(2, -1)[rank // 2]
    y = distributed.normalize(half(x), process_group=group, check=False)
    assert_close(y, half(want))
    assert_close(half(*torch.autograd.grad(y, x, half(dy))), half(*torch.autograd.grad(want, x, dy)))


def test_a_group_of_some_ranks() -> None:
    on_gloo(pair)


def disagreements() -> None:
    x = random(2, 6, 4)
    for usual, odd, message in [
        ({}, {"x": x[:1]}, r"rank 0 has shape \[2, 6, \*\].*; rank 2 has shape \[1, 6, \*\]"),
        ({}, {"x": x.view(6, 2, 4)}, r"rank 2 has shape \[6, 2, \*\]"),
        ({"x": x[:, :4]}, {"axes": 1}, r"rank 2 has shape \[2, \*, 4\]"),
        ({"groups": 3}, {"groups": 2}, "rank 2 has 2 samples of 6 channels in 2 groups"),
        ({"groups": 3}, {"x": x[:, :3]}, "rank 2 has 2 samples of 3 channels"),
        ({"groups": 3}, {"groups": 4}, "rank 2 has a mistake"),
        ({}, {"x": x.double()}, "rank 2 has a mistake"),
        ({}, {"activation": "none"}, r"rank 2 has a mistake \(there is no activation"),
        ({}, {"scale": x[0, 0, :3]}, r"rank 2 has a mistake \(scale .* x of shape \[2, 6, 4\]"),
        ({}, {"out_dtype": torch.int8}, "rank 2 has a mistake .* needs an out_scale"),
        ({}, {"residual": x, "sum_dtype": torch.float16}, "rank 2 has a mistake .* drop sum_dtype"),
        ({}, {"bias": 1.0}, r"rank 2 has a mistake \(expected a tensor"),
        ({}, {"mean": False}, "rank 2 has .* mean=False"),
        ({}, {"eps": 0.5}, "rank 2 has .* eps=0.5"),
        ({}, {"x": x.clone().requires_grad_()}, "rank 2 has .* a gradient of x"),
    ]:
        with pytest.raises(mvnorm.Error, match=message):
            distributed.normalize(**{"x": x} | usual | (odd if dist.get_rank() == 2 else {}))
    # A graph finds the runtime's mistakes when it runs. With any other, the call is not compiled.
    for odd in {"activation": "none"}, {"sum_dtype": torch.float16}:
        with pytest.raises(mvnorm.Error, match="rank 2 has a mistake"):
            torch.compile(distributed.normalize, backend="eager")(x, **odd if dist.get_rank() == 2 else {})
    # They are still in step, and may spell the same sets differently.
    assert_close(distributed.normalize(x, axes=2 if dist.get_rank() else -1), F.layer_norm(x, [4]))


def test_ranks_that_disagree_all_raise() -> None:
    on_gloo(disagreements)


def refusals() -> None:
    x = random(2, 4).requires_grad_()
    with pytest.raises(mvnorm.Error, match="drop sum_dtype"):
        distributed.normalize(x, residual=x, sum_dtype=torch.bfloat16)
    with pytest.raises(mvnorm.Error, match="there is no activation"):
        distributed.normalize(x, activation="none")
    with pytest.raises(mvnorm.Error, match="no second derivative"):
        torch.autograd.grad(distributed.normalize(x).sum(), x, create_graph=True)
    with pytest.raises(mvnorm.Error, match="quantized y has no gradient"):
        distributed.normalize(x, out_dtype=torch.float8_e4m3fn, out_scale=torch.ones(1)).float().sum().backward()


def test_refusals() -> None:
    on_gloo(refusals)


def train(prepare: Callable[[nn.Module], nn.Module], share: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
    torch.manual_seed(0)
    batches, targets = random(4, 2 * RANKS, 4, 6), random(4, 2 * RANKS, 8, 6)
    model = nn.Sequential(nn.Conv1d(4, 8, 1), nn.GroupNorm(2, 8), nn.Tanh(), nn.LayerNorm(6), nn.RMSNorm(6))
    prepared, optimizer = prepare(model), torch.optim.SGD(model.parameters(), lr=0.1)
    for x, target in zip(batches, targets, strict=True):
        optimizer.zero_grad()
        F.mse_loss(prepared(share(x)), share(target)).backward()
        optimizer.step()
    return model.state_dict()


def data_parallel() -> None:
    def prepare(model: nn.Module) -> nn.Module:
        assert len(mvnorm.torch.patch(model).swapped) == 3
        return nn.parallel.DistributedDataParallel(model)

    got = train(prepare, lambda batch: batch.chunk(RANKS)[dist.get_rank()])
    assert_close(got, train(lambda model: model, lambda batch: batch))


def test_data_parallel_training_follows_one_unpatched_process() -> None:
    on_gloo(data_parallel)


def test_importing_needs_neither_dtensor_nor_a_build_with_it() -> None:
    script = """if True:
        import importlib.metadata, sys, torch
        # As when it is installed. A checkout imports Dynamo to register the backend.
        importlib.metadata.entry_points = lambda **_: ["mvnorm"]
        for name in [name for name in vars(torch.distributed) if not name.startswith("__")]:
            delattr(torch.distributed, name)
        torch.distributed.is_available = lambda: False
        import mvnorm.torch
        mvnorm.torch.layer_norm(torch.ones(2, 4), [4])
        assert "torch.distributed.tensor" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", script], check=True)


def captured() -> None:
    x, scale, bias = image().values()

    def call() -> Tensor:
        return distributed.normalize(x, groups=3, scale=scale, bias=bias)

    # NCCL connects in its first collective, which a capture does not allow.
    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        y = call()
    x.mul_(2).sin_()
    graph.replay()
    exact.assert_near(y, exact.normalize(x, groups=3, scale=scale, bias=bias))
    # NCCL does not shut down while a graph holds its kernels.
    graph.reset()


@pytest.mark.gpu
def test_a_cuda_graph() -> None:
    on_nccl(captured)
