"""`patch` on torch.nn's norms and on tiny Hugging Face models with random weights."""

import copy
import pickle
from collections.abc import Callable

import pytest
import torch
import transformers
from dispatched import pytorch_normalizes
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.testing import assert_close
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import mvnorm.torch
from mvnorm.torch import patch, unpatch

TINY = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
}


class Renamed(nn.LayerNorm):
    """A subclass that computes the same."""


KNOWN: list[Callable[[], nn.Module]] = [
    lambda: nn.LayerNorm(8),
    lambda: nn.RMSNorm(8),
    lambda: nn.GroupNorm(2, 8),
    lambda: nn.InstanceNorm1d(8, affine=True),
    lambda: Renamed(8),
    lambda: LlamaRMSNorm(8, eps=0.1),
    lambda: GemmaRMSNorm(8, eps=0.1),
]


def perturbed(module: nn.Module) -> nn.Module:
    """Fresh weights are ones or zeros, which hide a wrong formula."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    return module


@pytest.mark.parametrize(("kind", "norms"), [("gpt2", 5), ("llama", 5), ("qwen3", 9), ("gemma", 5), ("gemma2", 9)])
def test_language_models_keep_their_logits_and_gradients(kind: str, norms: int, device: str) -> None:
    config = transformers.AutoConfig.for_model(kind, **TINY)
    original = perturbed(transformers.AutoModelForCausalLM.from_config(config)).to(device).eval()
    patched = copy.deepcopy(original)
    report = patch(patched)
    assert (len(report.swapped), report.left) == (norms, {})
    tokens = torch.randint(50, (2, 7), device=device)

    def results(model: nn.Module) -> tuple[object, ...]:
        output = model(tokens, labels=tokens)
        return output.logits, torch.autograd.grad(output.loss, list(model.parameters())), model.state_dict()

    assert_close(results(patched), results(original), rtol=1e-4, atol=2e-5)
    assert pytorch_normalizes(original, tokens)
    assert not pytorch_normalizes(patched, tokens)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("weight_dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("kind", [LlamaRMSNorm, GemmaRMSNorm])
def test_hugging_face_types_and_rounding(
    kind: type[nn.Module], dtype: torch.dtype, weight_dtype: torch.dtype, autocast: bool, device: str
) -> None:
    norm, x = perturbed(kind(64)).to(device, weight_dtype), torch.randn(64, 64).to(device, dtype)
    with torch.autocast(device, enabled=autocast):
        want = norm(x)
        assert patch(norm).swapped == {"": kind.__name__}
        got = norm(x)
    assert got.dtype == want.dtype
    assert_close(got.to(dtype).float(), want.to(dtype).float(), rtol=max(2 * torch.finfo(dtype).eps, 1e-5), atol=1e-6)
    if dtype.itemsize == 2:
        # Rounding at the other place changes a quarter of the elements.
        assert (got != want).float().mean() < 0.01


@pytest.mark.parametrize("make", KNOWN)
def test_everything_about_a_module_stays(make: Callable[[], nn.Module]) -> None:
    norm, x, calls = perturbed(make()).eval(), torch.randn(2, 8, 8), []
    kind, weight, text = type(norm), norm.weight.requires_grad_(False), repr(norm)
    model = nn.Sequential(norm, nn.Tanh(), norm)
    want = model(x)
    hook = norm.register_forward_hook(lambda module, *_: calls.append(module))

    assert patch(model).swapped == {"0": kind.__name__}

    assert_close(model(x), want)
    assert calls == [norm, norm]
    hook.remove()
    assert not pytorch_normalizes(model, x)
    assert len(calls) == 2
    assert model[0] is model[2] is norm and isinstance(norm, kind) and repr(norm) == text
    assert norm.weight is weight and not weight.requires_grad
    assert model.training and not norm.training
    again = patch(model)
    assert (again.swapped, again.left) == ({}, {"0": f"{kind.__name__} is already mvn's"})


@pytest.mark.parametrize("make", KNOWN)
def test_a_patched_module_is_copied_pickled_and_compiled(make: Callable[[], nn.Module]) -> None:
    norm, x = perturbed(make()), torch.randn(2, 8, 8)
    original = copy.deepcopy(norm)
    patch(norm)
    for twin in copy.deepcopy(norm), pickle.loads(pickle.dumps(norm)):
        assert type(twin) is type(norm) and twin.weight is not norm.weight
        assert torch.equal(twin(x), norm(x))
    torch.compiler.reset()
    # Inside torch.compile, only groups stay mvn's.
    computes = norm if isinstance(norm, (nn.GroupNorm, nn.modules.instancenorm._InstanceNorm)) else original
    assert torch.equal(torch.compile(norm, fullgraph=True, backend="aot_eager")(x), computes(x))


class ChannelsFirst(nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.mT).mT


class Doubled(nn.InstanceNorm1d):
    def _apply_instance_norm(self, input: Tensor) -> Tensor:
        return 2 * super()._apply_instance_norm(input)


class AlongColumns(GemmaRMSNorm):
    def _norm(self, x: Tensor) -> Tensor:
        return x * torch.rsqrt(x.pow(2).mean(-2, keepdim=True) + self.eps)


class Marked(nn.Parameter):
    """Stands for a quantized or a sharded weight."""


def with_attribute(name: str, value: object) -> nn.Module:
    norm = nn.LayerNorm(8)
    setattr(norm, name, value)
    return norm


def namesake() -> nn.Module:
    """Llama's name and attributes, and another formula."""
    return type("LlamaRMSNorm", (LlamaRMSNorm,), {"forward": lambda self, x: self.weight * x})(8)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: ChannelsFirst(8), "does not recognize"),
        (lambda: Doubled(8), "does not recognize"),
        (lambda: AlongColumns(8), "does not recognize"),
        (namesake, "does not recognize"),
        (lambda: nn.LocalResponseNorm(2), "does not recognize"),
        (lambda: nn.BatchNorm1d(8), "only with batch_norm=True"),
        (lambda: nn.InstanceNorm1d(8, track_running_stats=True), "running statistics"),
        (lambda: with_attribute("forward", torch.tanh), "replaced on the instance"),
        (lambda: with_attribute("weight", Marked(torch.ones(8))), "weight of type Marked"),
        (lambda: parametrize.register_parametrization(nn.LayerNorm(8), "weight", nn.Tanh()), "parametrized"),
    ],
)
def test_what_is_not_known_is_left_and_reported(make: Callable[[], nn.Module], reason: str) -> None:
    norm = make()
    kind = type(norm)
    report = patch(nn.Sequential(nn.Linear(8, 8), norm))
    assert (report.swapped, list(report.left)) == ({}, ["1"])
    assert reason in report.left["1"]
    assert type(norm) is kind


@pytest.mark.parametrize("kind", [nn.LayerNorm, LlamaRMSNorm])
def test_a_class_that_another_library_changed_is_left(kind: type[nn.Module], monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(kind, "forward", lambda self, x: x)
    assert list(patch(kind(8)).left) == [""]


def test_the_report_reads_well() -> None:
    model = nn.Sequential(nn.LayerNorm(8), nn.BatchNorm1d(8), nn.LayerNorm(8), mvnorm.torch.RMSNorm(8))
    assert str(patch(model)).splitlines() == [
        "swapped 2, left 2",
        "  swapped 0 and 1 more: LayerNorm",
        "  left 1: BatchNorm1d is swapped only with batch_norm=True",
        "  left 3: RMSNorm is already mvn's",
    ]


@pytest.mark.parametrize("make", KNOWN)
def test_unpatch_gives_the_original_back(make: Callable[[], nn.Module]) -> None:
    norm, x = perturbed(make()), torch.randn(2, 8, 8)
    kind, attributes, want = type(norm), dict(vars(norm)), norm(x)
    patch(norm, exact_layouts=True)
    assert unpatch(norm).swapped == {"": kind.__name__}
    assert type(norm) is kind and vars(norm) == attributes
    assert torch.equal(norm(x), want)
    assert b"mvnorm" not in pickle.dumps(norm)
    assert unpatch(norm) == mvnorm.torch.PatchReport()


def test_unpatch_leaves_what_patch_did_not_make() -> None:
    model = nn.Sequential(nn.LayerNorm(8), mvnorm.torch.RMSNorm(8))
    patch(model)
    parametrize.register_parametrization(model[0], "weight", nn.Tanh())
    assert unpatch(model).left == {"0": "ParametrizedLayerNorm is a subclass of mvn's that patch did not make"}
    assert type(model[1]) is nn.RMSNorm


def test_modules_are_selected() -> None:
    model = nn.Sequential(nn.LayerNorm(8), nn.Tanh(), nn.GroupNorm(2, 8), nn.LayerNorm(8))
    report = patch(model, select=lambda _, module: isinstance(module, nn.LayerNorm))
    assert (list(report.swapped), report.left) == (["0", "3"], {"2": "GroupNorm was not selected"})
    assert unpatch(model, select=lambda name, _: name == "3").left == {"0": "LayerNorm was not selected"}
    assert [type(module) for module in model] == [mvnorm.torch.LayerNorm, nn.Tanh, nn.GroupNorm, nn.LayerNorm]


@pytest.mark.parametrize("swap", [patch, unpatch])
def test_mistakes(swap: Callable[..., object]) -> None:
    with pytest.raises(TypeError, match="not dict"):
        swap({})
    for select in nn.LayerNorm, ["0"]:
        with pytest.raises(TypeError, match="a function of a name and a module"):
            swap(nn.LayerNorm(8), select=select)
