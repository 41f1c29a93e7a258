"""No tracer misses a call, and what traced a model before `patch` traces it after."""

import copy
import io
from collections.abc import Callable
from typing import Any

import exact
import pytest
import torch
from exact import assert_near, assert_same_function, leaf
from released_model import SHAPE, Norms
from tiny_models import perturbed
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import mvnorm.torch as ours

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
)

Tracer = Callable[[nn.Module, Tensor], Callable[[Tensor], Any]]

TRACERS: dict[str, Tracer] = {
    "make_fx": lambda model, x: make_fx(model)(x),
    "make_fx before dispatch": lambda model, x: make_fx(model, pre_dispatch=True)(x),
    "export": lambda model, x: torch.export.export(model, (x,), strict=False).module(),
    "strict export": lambda model, x: torch.export.export(model, (x,), strict=True).module(),
}
if hasattr(torch.jit, "trace"):
    TRACERS["jit"] = torch.jit.trace
FUSED: dict[str, dict[str, Any]] = {
    "plain": {},
    "groups": {"groups": 2, "activation": "silu", "scale_offset": 1.0},
    "rms": {"mean": False},
}
each_tracer = pytest.mark.parametrize("trace", TRACERS.values(), ids=TRACERS)


def patched(model: nn.Module) -> nn.Module:
    model = copy.deepcopy(model)
    ours.patch(model)
    return model


class Call(nn.Module):
    def __init__(self, function: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Any:
        return self.function(x)


@each_tracer
@pytest.mark.parametrize("with_gradients", [True, False])
def test_a_traced_model_computes_and_trains(trace: Tracer, with_gradients: bool, device: str) -> None:
    original, x = Norms().to(device), leaf(*SHAPE, device=device)
    with torch.set_grad_enabled(with_gradients):
        traced = trace(patched(original), torch.randn_like(x))
    assert_same_function(lambda: traced(x), lambda: original(x), [x])


@each_tracer
@pytest.mark.parametrize("with_gradients", [True, False])
@pytest.mark.parametrize("options", FUSED.values(), ids=FUSED)
def test_a_traced_fused_form(trace: Tracer, with_gradients: bool, options: dict[str, Any], device: str) -> None:
    def block(normalize: Any) -> Call:
        return Call(lambda x: normalize(x, residual=x.flip(0), scale=x[0, 0, 0], **options))

    with torch.set_grad_enabled(with_gradients):
        traced = trace(block(ours.normalize), leaf(*SHAPE, device=device))
    x = leaf(*SHAPE, device=device)
    assert_same_function(lambda: traced(x), lambda: block(exact.normalize)(x), [x])


@pytest.mark.parametrize("name", ["make_fx", "make_fx before dispatch", "strict export"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_hugging_faces_norms_are_recorded_as_operators(name: str, dtype: torch.dtype) -> None:
    original = perturbed(nn.Sequential(LlamaRMSNorm(6, eps=0.3), GemmaRMSNorm(6, eps=0.3)))
    model, (x, other) = copy.deepcopy(patched(original)).to(dtype), torch.randn(2, 5, 6, dtype=dtype)
    traced: Any = TRACERS[name](model, other)
    assert traced.code.count("mvnorm.normalize") == 2
    assert torch.equal(traced(x), model(x))
    assert_near(traced(x), original.to(dtype)(x))


class Moody(LlamaRMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) if len(x) < 10 else x


def test_an_export_keeps_a_branch_on_a_size() -> None:
    x = torch.randn(12, 6)
    assert torch.equal(TRACERS["strict export"](patched(nn.Sequential(Moody(6))), x)(x), x)


@each_tracer
def test_traced_moments(trace: Tracer) -> None:
    block = Call(lambda x: ours.normalize(x, moments=ours.merge_moments(ours.moments(x)[None])))
    x, other = torch.randn(2, *SHAPE)
    assert_near(trace(block, other)(x), exact.normalize(x))


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_the_backward_pass_of_an_eager_call_is_traced(pre_dispatch: bool) -> None:
    x, (dy, other) = leaf(3, 8, device="cpu"), torch.randn(2, 3, 8)
    y = ours.layer_norm(x, (8,))

    def dx(dy: Tensor) -> Tensor:
        return torch.autograd.grad(y, x, dy, retain_graph=True)[0]

    assert torch.equal(make_fx(dx, pre_dispatch=pre_dispatch)(other)(dy), dx(dy))


def test_a_function_mode_sees_the_operator() -> None:
    seen = []

    class Watcher(TorchFunctionMode):
        def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
            seen.append(func)
            return func(*args, **(kwargs or {}))

    with torch.device("cpu"), Watcher():
        ours.layer_norm(torch.ones(2, 8), (8,))
    assert torch.ops.mvnorm.normalize in seen


def test_a_symbolic_trace() -> None:
    original, x = Norms(), leaf(*SHAPE, device="cpu")
    traced = torch.fx.symbolic_trace(patched(original))
    assert_same_function(lambda: traced(x), lambda: original(x), [x])


def test_a_symbolic_trace_of_instance_norm_takes_either_rank() -> None:
    traced, x = torch.fx.symbolic_trace(ours.InstanceNorm1d(4)), torch.randn(SHAPE)
    for fitting in x[0], x[0, 0]:
        assert_near(traced(fitting), nn.InstanceNorm1d(4)(fitting))
    with pytest.raises(AssertionError, match="expected 2D or 3D input"):
        traced(x)


def test_onnx_gets_the_graph_of_the_original() -> None:
    # Imported here, so that the GPU tests of this file run without it.
    import onnx.reference

    def exported(model: nn.Module) -> Any:
        torch.onnx.export(model, (torch.randn(SHAPE),), file := io.BytesIO(), dynamo=False)
        return onnx.load_from_string(file.getvalue())

    # PyTorch cannot export its own RMSNorm this way.
    original, x = Norms(), torch.randn(SHAPE)
    del original[2:4]
    model = exported(patched(original))
    assert [node.op_type for node in model.graph.node] == [node.op_type for node in exported(original).graph.node]
    (y,) = onnx.reference.ReferenceEvaluator(model).run(None, {model.graph.input[0].name: x.numpy()})
    assert_near(torch.from_numpy(y), original(x))


SELECTIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "samples": lambda x, mask: x[mask][:, 0],
    "gaps": lambda x, mask: x[mask][:, 0, :, ::2],
    "channels last": lambda x, mask: x[mask][:, 0].permute(0, 3, 1, 2),
    "transposed": lambda x, mask: x[mask][:, 0].transpose(1, 3),
    "pixels": lambda x, mask: x[:, 0, :, mask],
}


@pytest.mark.parametrize("select", SELECTIONS.values(), ids=SELECTIONS)
def test_sizes_that_depend_on_data_compile(select: Any, device: str) -> None:
    def block(norms: nn.Module, x: Tensor, mask: Tensor) -> tuple[Tensor, ...]:
        return tuple(norm(select(x, mask)) for norm in norms)

    torch.compiler.reset()
    kinds = [nn.LayerNorm(4), nn.RMSNorm(4), nn.GroupNorm(2, 4), LlamaRMSNorm(4), Call(ours.normalize)]
    # PyTorch's own InstanceNorm needs to know the number of pixels too.
    if select is not SELECTIONS["pixels"]:
        kinds.append(nn.InstanceNorm2d(4))
    norms, x = patched(nn.ModuleList(kinds).to(device)), leaf(4, 2, 4, 4, 4, device=device)
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    for mask in torch.tensor([[1, 0, 1, 1], [0, 1, 0, 0]], dtype=torch.bool, device=device):
        assert_same_function(lambda m=mask: compiled(norms, x, m), lambda m=mask: block(norms, x, m), [x])
