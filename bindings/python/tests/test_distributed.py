"""Sharded sets and data-parallel training, on three gloo processes that talk over loopback."""

from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.testing import assert_close

import mvnorm.torch
from mvnorm.torch import distributed

RANKS = 3
STRIPS = [7, 0, 4]
COLUMNS = [40, 23, 1]
PAIR = [0, 2]

Results = dict[str, list[Any]]


def random(*shapes: tuple[int, ...]) -> list[Tensor]:
    """The same on every rank."""
    torch.manual_seed(0)
    return [torch.randn(shape) for shape in shapes]


def image() -> tuple[Tensor, Tensor, Tensor]:
    """Far from zero, and brighter towards the bottom, so that no strip's own statistics would do."""
    x, scale, bias = random((2, 12, sum(STRIPS), 5), (12,), (12,))
    x += 1000 + torch.arange(sum(STRIPS))[:, None]
    return x.contiguous(memory_format=torch.channels_last), scale, bias


def tokens() -> list[Tensor]:
    """x, a residual and a scale."""
    return random((2, 5, sum(COLUMNS)), (2, 5, sum(COLUMNS)), (sum(COLUMNS),))


def strips(rank: int) -> Tensor:
    x, scale, bias = image()
    return distributed.normalize(x.split(STRIPS, 2)[rank], groups=3, scale=scale, bias=bias, activation="silu")


def columns(rank: int) -> tuple[Tensor, Tensor]:
    x, residual, scale = (whole.split(COLUMNS, -1)[rank] for whole in tokens())
    with torch.no_grad():
        return distributed.normalize(x, axes=[-1], mean=False, residual=residual, scale=nn.Parameter(scale), eps=1e-6)


def pair(rank: int) -> Tensor | str:
    group = dist.new_group(PAIR)
    try:
        return distributed.normalize(tokens()[0].chunk(2, -1)[rank // 2], axes=[-1], process_group=group)
    except mvnorm.Error as error:
        return str(error)


def train(prepare: Callable[[nn.Module], nn.Module], share: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
    batches, targets = random((4, 2 * RANKS, 4, 6), (4, 2 * RANKS, 8, 6))
    model = nn.Sequential(nn.Conv1d(4, 8, 1), nn.GroupNorm(2, 8), nn.Tanh(), nn.LayerNorm(6), nn.RMSNorm(6))
    prepared, optimizer = prepare(model), torch.optim.SGD(model.parameters(), lr=0.1)
    for x, target in zip(batches, targets, strict=True):
        optimizer.zero_grad()
        F.mse_loss(prepared(share(x)), share(target)).backward()
        optimizer.step()
    return model.state_dict()


def data_parallel(rank: int) -> dict[str, Tensor]:
    def prepare(model: nn.Module) -> nn.Module:
        assert len(mvnorm.torch.patch(model).swapped) == 3
        return nn.parallel.DistributedDataParallel(model)

    return train(prepare, lambda batch: batch.chunk(RANKS)[rank])


SCENARIOS = [strips, columns, pair, data_parallel]


def work(rank: int, folder: Path) -> None:
    store = dist.FileStore(str(folder / "store"), RANKS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=timedelta(minutes=2))
    torch.save([scenario(rank) for scenario in SCENARIOS], folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def results(tmp_path_factory: pytest.TempPathFactory) -> Results:
    """Each scenario's result on each rank. Processes are slow to start, so one set of them runs all."""
    folder = tmp_path_factory.mktemp("ranks")
    torch.multiprocessing.spawn(work, (folder,), nprocs=RANKS)
    ranks = [torch.load(folder / f"{rank}.pt") for rank in range(RANKS)]
    return {scenario.__name__: [rank[i] for rank in ranks] for i, scenario in enumerate(SCENARIOS)}


def test_an_image_in_uneven_strips(results: Results) -> None:
    x, scale, bias = (tensor.double() for tensor in image())
    assert [strip.shape[2] for strip in results["strips"]] == STRIPS
    assert results["strips"][0].is_contiguous(memory_format=torch.channels_last)
    assert_close(torch.cat(results["strips"], 2), F.silu(F.group_norm(x, 3, scale, bias)).float())


def test_a_tensor_parallel_rms_norm(results: Results) -> None:
    x, residual, scale = tokens()
    y, total = (torch.cat(parts, -1) for parts in zip(*results["columns"], strict=True))
    assert torch.equal(total, x + residual)
    assert_close(y, F.rms_norm(total, scale.shape, scale, 1e-6))


def test_a_group_of_some_ranks(results: Results) -> None:
    left, outsider, right = results["pair"]
    assert_close(torch.cat([left, right], -1), F.layer_norm(tokens()[0], [sum(COLUMNS)]))
    assert outsider == "rank 1 is not in process_group"


def test_data_parallel_training_follows_one_unpatched_process(results: Results) -> None:
    want = train(lambda model: model, lambda batch: batch)
    for weights in results["data_parallel"]:
        assert_close(weights, want)


@pytest.mark.gpu
def test_one_rank_of_nccl() -> None:
    x, scale, bias = (tensor.cuda() for tensor in image())
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        y = distributed.normalize(x, groups=3, scale=scale, bias=bias)
        assert_close(y, F.group_norm(x.double(), 3, scale.double(), bias.double()).float())
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("name", ["x", "scale", "bias", "residual"])
def test_a_gradient_is_refused(name: str) -> None:
    tensors = {"x": torch.ones(4), name: torch.ones(4, requires_grad=True)}
    with pytest.raises(mvnorm.Error, match=f"{name} requires a gradient.*inference only"):
        distributed.normalize(**tensors, axes=[-1])


def test_a_sum_of_another_type_is_refused() -> None:
    x = torch.ones(4, dtype=torch.bfloat16)
    with pytest.raises(mvnorm.Error, match="drop sum_dtype"):
        distributed.normalize(x, residual=x, sum_dtype=torch.float32)
