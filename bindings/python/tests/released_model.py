"""The model that `released/` holds, as commit 9da04ff saved it: every class that `patch` makes, and every operator.

Running this file writes that folder anew, which is right only with that commit's package.
"""

import pickle
import zipfile
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import mvnorm.torch

PICKLE = Path(__file__).parent / "released" / "patched.pickle"
PROGRAM = PICKLE.with_suffix(".pt2")
SHAPE = (2, 4, 4, 4)


class OwnLayerNorm(nn.LayerNorm): ...


class OwnRMSNorm(nn.RMSNorm): ...


class OwnGroupNorm(nn.GroupNorm): ...


class OwnInstanceNorm1d(nn.InstanceNorm1d): ...


class OwnInstanceNorm2d(nn.InstanceNorm2d): ...


class OwnInstanceNorm3d(nn.InstanceNorm3d): ...


class Norms(nn.ModuleList):
    """Each norm of x, stacked."""

    def __init__(self) -> None:
        super().__init__()
        self.extend(kind(4, eps=0.1) for kind in (nn.LayerNorm, OwnLayerNorm, nn.RMSNorm, OwnRMSNorm))
        self.extend(kind(4, eps=0.1) for kind in (LlamaRMSNorm, GemmaRMSNorm))
        self.extend(kind(2, 4) for kind in (nn.GroupNorm, OwnGroupNorm))
        self.extend(kind(4, affine=True) for kind in (nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d))
        self.extend(kind(4, affine=True) for kind in (OwnInstanceNorm1d, OwnInstanceNorm2d, OwnInstanceNorm3d))
        for position, parameter in enumerate(self.parameters()):
            parameter.data = torch.tensor([0.5, -1.0, 1.5, 2.0]) + position / 8

    def forward(self, x: Tensor) -> Tensor:
        def shaped(norm: nn.Module) -> Tensor:
            if isinstance(norm, nn.InstanceNorm1d):
                return x.flatten(2)
            return x.unsqueeze(2) if isinstance(norm, nn.InstanceNorm3d) else x

        return torch.stack([norm(shaped(norm)).reshape(SHAPE) for norm in self])


class Program(nn.Module):
    """The norms, a LayerNorm by way of its shards' moments, and that LayerNorm's dx."""

    def __init__(self, norms: Norms) -> None:
        super().__init__()
        self.norms = norms

    def forward(self, x: Tensor, dy: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        shards = torch.stack([mvnorm.torch.moments(half) for half in x.chunk(2, -1)])
        sharded = mvnorm.torch.normalize(x, moments=mvnorm.torch.merge_moments(shards))
        options = ([-1], None, 1, True, True, 1e-5, False, 0.0, False, None, None, False, False)
        statistics = torch.ops.mvnorm.normalize(x, *[None] * 7, True, *options)[3]
        wanted = [True, False, False]
        dx = torch.ops.mvnorm.normalize_backward(dy, None, x, *[None] * 4, statistics, None, wanted, *options)[0]
        return self.norms(x), sharded, dx


def save() -> None:
    norms = Norms()
    assert len(mvnorm.torch.patch(norms).swapped) == len(norms)
    PICKLE.write_bytes(pickle.dumps(norms, protocol=4))
    with torch.no_grad():
        program = torch.export.export(Program(norms), (torch.zeros(SHAPE), torch.ones(SHAPE)), strict=True)
    for node in program.graph.nodes:
        # The rest names the files of the machine that exports.
        node.meta = {"val": node.meta["val"]} if "val" in node.meta else {}
    torch.export.save(program, PROGRAM)
    with zipfile.ZipFile(PROGRAM) as stored:
        members = {name: stored.read(name) for name in stored.namelist()}
    with zipfile.ZipFile(PROGRAM, "w", zipfile.ZIP_DEFLATED) as compressed:
        for name, contents in members.items():
            compressed.writestr(name, contents)


if __name__ == "__main__":
    # The pickle must name the classes by this module, not by `__main__`.
    import released_model

    released_model.save()
