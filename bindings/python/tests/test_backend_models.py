"""Real models at tiny sizes through the backend, patched models, and training on several ranks."""

import copy
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from backend_runs import assert_like_eager, compiled, leaf, outcome, watching
from exact import assert_near
from torch import Tensor, nn

import mvnorm.torch

sys.path.append(str(Path(__file__).resolve().parents[3] / "bench"))

from architectures import ARCHITECTURES, Architecture, made, step

LIBRARIES = {"convnext": "torchvision", "vit-train": "timm", "qwen3": "transformers", "llama-decode": "transformers"}


@pytest.mark.parametrize("architecture", ARCHITECTURES, ids=lambda architecture: architecture.name)
def test_every_norm_of_a_model_is_taken(architecture: Architecture) -> None:
    pytest.importorskip(LIBRARIES.get(architecture.name, "diffusers"))
    model, arguments = made(architecture, True, "cpu", torch.float32)
    with watching() as seen:
        result, *gradients = step(architecture, compiled(model), arguments)
    calls = []
    for module in model.modules():
        if "norm" in type(module).__name__.lower() and not list(module.children()):
            module.register_forward_hook(lambda module, *_: calls.append(module))
    wanted, *exact = step(architecture, model, arguments)
    assert (len(seen.formulas), seen.reasons) == (len(calls), [])
    error = 2e-2 if architecture.autocasts else 1e-4
    assert_near(result, wanted, error)
    if gradients:
        assert_near(*(torch.cat([each.flatten() for each in side]) for side in (gradients, exact)), error)


def block() -> nn.Module:
    torch.manual_seed(0)
    images = nn.Conv2d(4, 8, 1), nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 8, 1, bias=False)
    return nn.Sequential(*images, nn.Flatten(), nn.Linear(32, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 2))


def test_a_patched_model_gets_the_same_formulas() -> None:
    x, patched = leaf(3, 4, 2, 2), block()
    mvnorm.torch.patch(patched)
    plain = assert_like_eager(block(), x, then="aot_eager").formulas
    assert assert_like_eager(patched, x, then="aot_eager").formulas == plain
    assert len(plain) == 2


def test_under_another_backend_a_patched_model_keeps_only_its_groups() -> None:
    model, x, graphs = block(), leaf(3, 4, 2, 2), []
    patched = copy.deepcopy(model)
    mvnorm.torch.patch(patched)
    torch.compiler.reset()
    ours = torch.compile(patched, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    for actual, wanted in zip(outcome(ours, [x]), outcome(model, [x]), strict=True):
        assert_near(actual, wanted)
    assert [str(node.target) for node in graphs[0].graph.nodes if "mvnorm" in str(node.target)] == [
        "mvnorm.group_norm.default"
    ]
    assert "mvnorm.normalize" in str(torch.export.export(patched[6], (torch.randn(3, 8),), strict=True).graph)


RANKS = 2


class Wide(nn.Module):
    """Its weights fill more than one of DDP's buckets, so Dynamo cuts its graph in two."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(block(), nn.Linear(2, 600), nn.LayerNorm(600), nn.Linear(600, 600))

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x)


def batch() -> Tensor:
    return torch.randn(2 * RANKS, 4, 2, 2, generator=torch.Generator().manual_seed(1))


def train(rank: int, folder: Path) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    store = dist.FileStore(str(folder / "store"), RANKS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=timedelta(minutes=2))
    results = {}
    for kind in "ddp", "fsdp":
        model = Wide()
        if kind == "ddp":
            wrapped = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
        else:
            wrapped = fully_shard(model, mesh=init_device_mesh("cpu", (RANKS,)))
        with watching("aot_eager") as seen:
            compiled(wrapped, fullgraph=False)(batch().chunk(RANKS)[rank]).square().mean().backward()
        gradients = [each.grad if kind == "ddp" else each.grad.full_tensor() for each in model.parameters()]
        results[kind] = len(seen.formulas), torch.cat([each.flatten() for each in gradients])
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()


def test_data_parallel_gradients_are_those_of_one_process(tmp_path: Path) -> None:
    torch.multiprocessing.spawn(train, (tmp_path,), nprocs=RANKS)
    model = Wide()
    model(batch()).square().mean().backward()
    wanted = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    for rank in range(RANKS):
        for formulas, gradients in torch.load(tmp_path / f"{rank}.pt").values():
            assert formulas == 3
            assert_near(gradients, wanted)
