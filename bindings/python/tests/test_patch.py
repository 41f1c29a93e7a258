"""`patch` on single norms: what it keeps, what it leaves, and what it reports."""

import copy
import pickle
from collections.abc import Callable

import pytest
import torch
from dispatched import pytorch_normalizes
from tiny_models import perturbed
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.testing import assert_close
from transformers.models.esm.modeling_esmfold import EsmFoldLayerNorm
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import mvnorm.torch
from mvnorm.torch import patch, unpatch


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


F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
# Each is a trace: x's type, the weight's, and whether autocast is on.
TYPES = [
    *((dtype, dtype, False) for dtype in (F16, BF16, F32)),
    *((*pair, False) for pair in ((BF16, F32), (F32, F16), (F16, BF16), (F64, F32), (BF16, F64))),
    (BF16, F32, True),
]


@pytest.mark.parametrize(("dtype", "weight_dtype", "autocast"), TYPES, ids=str)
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


class Unbiased(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        return x / x.std(-1, keepdim=True)


class AdaptiveNorm(nn.Module):
    """Normalizes by itself, beside a layer."""

    def __init__(self) -> None:
        super().__init__()
        self.gate = nn.Linear(8, 8)

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.layer_norm(x, (8,)) * self.gate(x)


class Marked(nn.Parameter):
    """Stands for a quantized weight."""


def with_attribute(name: str, value: object) -> nn.Module:
    norm = nn.LayerNorm(8)
    setattr(norm, name, value)
    return norm


def namesake() -> nn.Module:
    """Llama's name and attributes, and another formula."""
    return type("LlamaRMSNorm", (LlamaRMSNorm,), {"forward": lambda self, x: self.weight * x})(8)


@pytest.mark.parametrize("kind", [ChannelsFirst, Doubled, AlongColumns])
def test_a_subclass_keeps_its_own_meaning(kind: type[nn.Module]) -> None:
    norm, x = perturbed(kind(8)), torch.randn(2, 8, 8)
    want = norm(x)
    assert patch(norm).swapped == {"": kind.__name__}
    assert_close(norm(x), want)
    assert not pytorch_normalizes(norm, x)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (namesake, "computes no norm"),
        (lambda: nn.LocalResponseNorm(2), "computes no norm"),
        (lambda: Unbiased(8), "unbiased variance"),
        (AdaptiveNorm, "layers of its own"),
        (lambda: nn.SyncBatchNorm(8), "shares its statistics between ranks"),
        (lambda: nn.BatchNorm1d(8), "running statistics"),
        (lambda: nn.BatchNorm1d(8, track_running_stats=False), "only with batch_norm=True"),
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


def test_a_wrapper_is_not_reported() -> None:
    wrapper = type("PreNorm", (nn.Sequential,), {})(nn.LayerNorm(8), nn.Linear(8, 8))
    assert patch(wrapper) == mvnorm.torch.PatchReport(swapped={"0": "LayerNorm"})


def test_the_report_reads_well() -> None:
    model = nn.Sequential(nn.LayerNorm(8), nn.BatchNorm1d(8), nn.LayerNorm(8), mvnorm.torch.RMSNorm(8))
    assert str(patch(model)).splitlines() == [
        "swapped 2, left 2",
        "  swapped 0 and 1 more: LayerNorm",
        "  left 1: BatchNorm1d keeps running statistics",
        "  left 3: RMSNorm is already mvn's",
    ]


def test_the_report_learns_of_calls_that_fall_back(caplog: pytest.LogCaptureFixture) -> None:
    norms = [nn.LayerNorm(8), nn.RMSNorm(8), nn.GroupNorm(2, 8), nn.InstanceNorm1d(8), nn.BatchNorm1d(8)]
    model, x = nn.Sequential(*norms, ChannelsFirst(8)), torch.randn(2, 8, 8)
    report = patch(model, batch_norm=True)
    model(x)
    for mistaken in model[0], model[-1]:
        with pytest.raises(RuntimeError):
            mistaken(x[:, :3, :3])
    assert report.fell_back == {}

    with caplog.at_level("INFO", "mvnorm"):
        for _ in range(2):
            model.double()(x.double())
    assert list(report.fell_back) == list(report.swapped)
    assert [record.name for record in caplog.records].count("mvnorm") == len(model)
    assert all("float64" in note or "f64" in note for note in report.fell_back.values())
    model.float().eval()(x)
    assert "applies its running statistics" in report.fell_back["4"]


def test_a_module_is_tried_in_its_own_type() -> None:
    model = nn.Sequential(EsmFoldLayerNorm(8).bfloat16(), EsmFoldLayerNorm(8))
    report = patch(model)
    assert str(report).startswith("swapped 2 (1 fell back), left 0\n")
    assert "fell back 0: EsmFoldLayerNorm in bfloat16 cannot be traced" in str(report)
    assert pytorch_normalizes(model[0], torch.randn(3, 8).bfloat16())
    assert not pytorch_normalizes(model.float(), torch.randn(3, 8))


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
