"""`patch` swaps every norm of each architecture, mvn computes them, and the results and gradients stay."""

import copy
import re
from collections.abc import Collection
from typing import Any

import pytest
import torch
from exact import assert_near
from tiny_models import ARCHITECTURES, Architecture, perturbed
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from mvnorm.torch import patch, unpatch


class Statistics(TorchDispatchMode):
    """Notes the modules in whose own `forward` PyTorch measures something. It hooks no part of the `norms`."""

    def __init__(self, model: nn.Module, norms: Collection[str] = ()) -> None:
        super().__init__()
        self.places: set[str] = set()
        self._running: list[str] = []
        for name, module in model.named_modules():
            if name.rpartition(".")[0] not in norms:
                module.register_forward_pre_hook(lambda *_, name=name: self._running.append(name))
                module.register_forward_hook(lambda *_: self._running.__delitem__(-1))

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        if re.match(r"aten::(.*_norm|r?sqrt|var|std)", func.name()):
            self.places.update(self._running[-1:])
        return func(*args, **(kwargs or {}))


def outcome(architecture: Architecture, model: nn.Module) -> list[Tensor]:
    torch.manual_seed(1)
    y = architecture.run(model)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    gradients = torch.autograd.grad(y, trained, torch.randn(y.shape), materialize_grads=True)
    return [y, torch.cat([gradient.flatten() for gradient in gradients])]


def built(name: str) -> nn.Module:
    architecture = ARCHITECTURES[name]
    library = pytest.importorskip(architecture.library, reason=f"{architecture.library} is not installed")
    return perturbed(architecture.build(library))


# These normalize outside any norm module: the queries and keys of a linear attention, and a convolution's weights.
OUTSIDE = {"Qwen3-Next": "linear_attn", "wav2vec 2.0": "parametrizations.weight.0"}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_norm_is_swapped(name: str) -> None:
    architecture, original = ARCHITECTURES[name], built(name)
    patched = copy.deepcopy(original)
    report = patch(patched, batch_norm=True)
    outside = OUTSIDE.get(name, ())
    assert [place for place in report.left if not place.endswith(outside)] == []
    assert sorted(set(report.swapped.values())) == architecture.norms.split()
    assert list(patched.state_dict()) == list(original.state_dict())
    for actual, wanted in zip(outcome(architecture, patched), outcome(architecture, original), strict=True):
        assert_near(actual, wanted, 1e-4)

    assert report.fell_back == {}

    def measured(model: nn.Module) -> set[str]:
        with Statistics(model, report.swapped) as statistics:
            architecture.run(model)
        return {place for place in statistics.places if not place.endswith(outside)}

    assert set() < measured(original) <= set(report.swapped)
    assert measured(patched) == set()


@pytest.mark.parametrize("patches_first", [True, False])
@pytest.mark.parametrize("name", ["GPT-2", "Llama"])
def test_a_model_that_accelerate_offloads(name: str, patches_first: bool) -> None:
    accelerate = pytest.importorskip("accelerate", reason="accelerate is not installed")
    model = built(name).eval()

    def result() -> tuple[Tensor, set[str]]:
        torch.manual_seed(1)
        with Statistics(model) as statistics:
            return ARCHITECTURES[name].run(model), statistics.places

    wanted, norms = result()
    steps = [lambda: patch(model), lambda: accelerate.cpu_offload(model, torch.device("cpu"))]
    for step in steps if patches_first else steps[::-1]:
        step()
    assert all(parameter.is_meta for parameter in model.parameters())
    for change, pytorchs in (id, set()), (unpatch, norms), (accelerate.hooks.remove_hook_from_submodules, norms):
        change(model)
        y, places = result()
        assert_near(y, wanted)
        assert places == pytorchs
    assert set(patch(model).swapped) == norms
    assert result()[1] == set()
