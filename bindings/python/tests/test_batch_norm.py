"""`batch_norm` and its modules against PyTorch's in f64. PyTorch's own samples are in `test_opinfo`."""

import copy
import inspect
import pickle
from collections.abc import Callable
from typing import Any

import pytest
import torch
from dispatched import pytorch_normalizes
from exact import assert_near, assert_same_function, derivatives, leaf
from torch import Tensor, nn
from torch.nn import functional

import mvnorm.torch as ours

SHAPE = (4, 6, 5, 7)


def pair(name: str, device: str, **arguments: Any) -> tuple[nn.Module, nn.Module]:
    """mvn's module, and PyTorch's in f64 with the same state."""
    module = getattr(ours, name)(6, device=device, **arguments)
    for parameter in module.parameters():
        nn.init.normal_(parameter)
    reference = getattr(nn, name)(6, device=device, **arguments).double()
    reference.load_state_dict(module.state_dict())
    return module, reference


def assert_same_step(run: Callable[[Tensor], Tensor], module: nn.Module, reference: nn.Module, x: Tensor) -> None:
    """Each result is held to the bound of its own type."""
    y, wanted = run(x), reference(x.double())
    assert y.dtype == x.dtype
    dy = torch.randn_like(y)
    gradients = torch.autograd.grad(y, [x, *module.parameters()], dy)
    exact = torch.autograd.grad(wanted, [x, *reference.parameters()], dy)
    for actual, expected in zip(
        (y, *gradients, *module.buffers()), (wanted, *exact, *reference.buffers()), strict=True
    ):
        if actual.is_floating_point():
            assert_near(actual, expected)
        else:
            assert actual == expected


@pytest.mark.parametrize(
    ("name", "arguments", "shape"),
    [
        ("BatchNorm1d", {"momentum": None}, (9, 6)),
        ("BatchNorm1d", {"affine": False, "eps": 0.1}, (1, 6, 5)),
        ("BatchNorm2d", {"momentum": 0.3}, SHAPE),
        ("BatchNorm2d", {"track_running_stats": False}, SHAPE),
        ("BatchNorm3d", {}, (2, 6, 3, 4, 5)),
    ],
)
def test_modules_stand_in(name: str, arguments: dict[str, Any], shape: tuple[int, ...], device: str) -> None:
    module, reference = pair(name, device, **arguments)
    for training in True, True, False, True:
        x = leaf(*shape, device=device) * 2 + 1
        assert_same_step(module.train(training), module, reference.train(training), x)
        assert pytorch_normalizes(copy.deepcopy(module), x) == (not training and module.track_running_stats)
    assert repr(module) == repr(reference)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_f32_parameters_under_autocast(dtype: torch.dtype, memory_format: torch.memory_format, device: str) -> None:
    module, reference = pair("BatchNorm2d", device)
    x = (leaf(*SHAPE, device=device, dtype=dtype) + 1).contiguous(memory_format=memory_format)
    with torch.autocast(device, dtype):
        assert_same_step(module, module, reference, x)
        y = module(x)
        assert y.dtype == copy.deepcopy(reference).float()(x).dtype and not pytorch_normalizes(module, x)
    assert y.stride() == torch.autograd.grad(y, x, y)[0].stride() == x.stride()


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_module_trains(dynamic: bool, device: str) -> None:
    torch.compiler.reset()
    module, reference = pair("BatchNorm2d", device)
    compiled = torch.compile(
        module, fullgraph=True, dynamic=dynamic, backend="aot_eager" if device == "cpu" else "inductor"
    )
    assert_same_step(compiled, module, reference, leaf(*SHAPE, device=device) + 1)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_step(compiled, module, reference, leaf(9 if dynamic else 4, *SHAPE[1:], device=device) + 1)


def test_a_symbolic_trace_counts_batches() -> None:
    module, reference = pair("BatchNorm2d", "cpu")
    assert_same_step(torch.fx.symbolic_trace(nn.Sequential(module)), module, reference, leaf(*SHAPE, device="cpu") + 1)


@pytest.mark.parametrize("affine", [False, True])
def test_the_result_may_be_changed_in_place(affine: bool, device: str) -> None:
    (module, reference), x = pair("BatchNorm2d", device, affine=affine), leaf(*SHAPE, device=device)
    assert_same_function(lambda: module(x).relu_(), lambda: reference(x.double()).relu(), [x])


def test_misaligned_running_statistics_are_updated() -> None:
    module, reference = pair("BatchNorm2d", "cpu")
    module.running_mean = torch.frombuffer(bytearray(25), dtype=torch.float32, offset=1)
    assert_same_step(module, module, reference, leaf(*SHAPE, device="cpu") + 1)


def test_other_orders_come_out_contiguous(device: str) -> None:
    assert ours.BatchNorm1d(6, device=device)(torch.randn(2, 5, 6, device=device).mT).is_contiguous()


def test_a_second_derivative(device: str) -> None:
    def normalize(library: Any, dtype: torch.dtype) -> Callable[..., Tensor]:
        mean, var = torch.ones(2, 6, device=device, dtype=dtype)
        return lambda x, w, b: library.batch_norm(x.to(dtype), mean, var, w.to(dtype), b.to(dtype), True)

    call = {"x": leaf(*SHAPE, device=device), "w": leaf(6, device=device), "b": leaf(6, device=device)}
    wanted = derivatives(normalize(functional, torch.float64), call, 2)
    for actual, expected in zip(derivatives(normalize(ours, torch.float32), call, 2), wanted, strict=True):
        assert_near(actual, expected)


@pytest.mark.parametrize(
    "mistake",
    [
        {"input": torch.ones(1, 6)},
        {"input": torch.ones(6)},
        {"input": torch.ones(4, 6, dtype=torch.int32)},
        {"weight": torch.ones(5)},
        {"weight": torch.ones(6, dtype=torch.bfloat16)},
        {"running_mean": torch.ones(7)},
        {"running_mean": torch.ones(6, requires_grad=True)},
        {"running_var": None},
        {"eps": 0.0},
    ],
    ids=lambda mistake: next(iter(mistake)),
)
def test_mistakes_raise_what_pytorch_raises(mistake: dict[str, Any]) -> None:
    call = {"input": torch.ones(4, 6), "running_mean": torch.ones(6), "running_var": torch.ones(6), "training": True}
    with pytest.raises((RuntimeError, ValueError, IndexError)) as theirs:
        functional.batch_norm(**call | mistake)
    with pytest.raises(theirs.type) as raised:
        ours.batch_norm(**call | mistake)
    assert str(raised.value) == str(theirs.value)


def test_the_signature_and_the_check_of_the_rank_are_pytorchs() -> None:
    mine, theirs = (inspect.signature(library.batch_norm).parameters.values() for library in (ours, functional))
    assert [(p.name, p.default) for p in mine] == [(p.name, p.default) for p in theirs]
    with pytest.raises(ValueError, match="expected 4D input"):
        ours.BatchNorm2d(4)(torch.ones(4, 4))


def test_patch_takes_it_only_when_asked() -> None:
    model, x = nn.Sequential(nn.BatchNorm2d(6), nn.SyncBatchNorm(6)), torch.randn(SHAPE)
    assert not ours.patch(model).swapped
    assert ours.patch(model, batch_norm=True).swapped == {"0": "BatchNorm2d"}
    assert not pytorch_normalizes(pickle.loads(pickle.dumps(model))[0], x)
    ours.unpatch(model)
    assert type(model[0]) is nn.BatchNorm2d


class Activated(nn.BatchNorm2d):
    """As timm's BatchNormAct2d is."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x).relu_()


def test_patch_takes_one_with_code_of_its_own(device: str) -> None:
    original, x = Activated(6).to(device), torch.randn(SHAPE, device=device, requires_grad=True)
    patched = copy.deepcopy(original)
    assert "keeps running statistics" in ours.patch(patched).left[""]
    report = ours.patch(patched, batch_norm=True)
    for _ in range(2):
        assert_same_function(lambda: patched(x), lambda: original(x), [x])
    torch.testing.assert_close(patched.state_dict(), original.state_dict())
    assert not pytorch_normalizes(copy.deepcopy(patched), x) and not report.fell_back
    assert torch.equal(patched.eval()(x), Activated.forward(patched, x))
    assert "applies its running statistics" in report.fell_back[""]
