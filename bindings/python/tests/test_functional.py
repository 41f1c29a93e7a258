"""The four norms where PyTorch's machinery surrounds them."""

import inspect
from collections.abc import Callable
from typing import Any

import pytest
import torch
from exact import assert_near, assert_same_function, leaf
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import functional
from torch.testing import assert_close

import mvnorm.torch as ours

# Each takes the module of norms, x of shape [N, 8, H, 8], and a weight of 8.
NORMS: dict[str, Callable[[Any, Tensor, Tensor], Tensor]] = {
    "layer_norm": lambda module, x, w: module.layer_norm(x, (8,), w, w),
    "rms_norm": lambda module, x, w: module.rms_norm(x, [8], w),
    "group_norm": lambda module, x, w: module.group_norm(x, 2, w, w),
    "instance_norm": lambda module, x, w: module.instance_norm(x, weight=w, bias=w),
}
VIEWS: dict[str, Callable[[Tensor], Tensor]] = {
    "offset": lambda x: x[1:],
    "gaps": lambda x: x[::2, :, 1:4],
    "transposed": lambda x: x.transpose(1, 3),
    "batch inside": lambda x: x.transpose(0, 2),
    "broadcast": lambda x: x[:1].expand(3, -1, -1, -1),
    "one sample": lambda x: x[2:3, :, ::2],
    "negated lazily": lambda x: torch.complex(x, x).conj().imag,
}
each_norm = pytest.mark.parametrize("norm", NORMS.values(), ids=NORMS)


def tensors(device: str, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
    return leaf(4, 8, 5, 8, device=device, dtype=dtype), leaf(8, device=device, dtype=dtype)


@pytest.mark.parametrize("name", NORMS)
def test_signatures_are_pytorchs(name: str) -> None:
    def parameters(module: object) -> list[tuple[str, object]]:
        return [(p.name, p.default) for p in inspect.signature(getattr(module, name)).parameters.values()]

    assert parameters(ours) == parameters(functional)


@each_norm
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views(norm: Any, view: Any, device: str) -> None:
    x, w = tensors(device)
    assert_same_function(lambda: norm(ours, view(x), w), lambda: norm(functional, view(x).double(), w.double()), [x, w])


@each_norm
def test_channels_last_is_kept(norm: Any, device: str) -> None:
    x, w = tensors(device)
    x = x.contiguous(memory_format=torch.channels_last)
    y = norm(ours, x, w)
    assert y.stride() == torch.autograd.grad(y.sum(), x)[0].stride() == x.stride()
    assert_same_function(lambda: norm(ours, x, w), lambda: norm(functional, x.double(), w.double()), [x, w])


def test_other_orders_come_out_contiguous(device: str) -> None:
    assert ours.layer_norm(torch.randn(2, 8, 5, device=device).transpose(1, 2), (8,)).is_contiguous()


@each_norm
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_f32_gradients_beside_16_bits_keep_their_own_bound(norm: Any, dtype: torch.dtype, device: str) -> None:
    x, w = leaf(4, 8, 5, 8, device=device, dtype=dtype), leaf(8, device=device)
    assert_same_function(lambda: norm(ours, x, w), lambda: norm(functional, x.double(), w.double()), [x, w])


@each_norm
def test_autocast_gives_pytorchs_type(norm: Any, device: str) -> None:
    x, w = tensors(device, torch.bfloat16)
    with torch.autocast(device, torch.bfloat16):
        assert norm(ours, x, w).dtype == norm(functional, x, w).dtype
        assert_same_function(lambda: norm(ours, x, w), lambda: norm(functional, x.float(), w.float()), [x, w])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rms_norms_default_eps_is_pytorchs(dtype: torch.dtype, device: str) -> None:
    x = torch.full((1, 8), 3e-4, dtype=dtype, device=device)
    assert_near(ours.rms_norm(x, (8,)), functional.rms_norm(x, (8,)))


@each_norm
def test_f64_goes_to_pytorch(norm: Any) -> None:
    x, w = tensors("cpu", torch.float64)
    assert torch.equal(norm(ours, x, w), norm(functional, x, w))


@each_norm
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_gradient_penalty(norm: Any, dtype: torch.dtype, device: str) -> None:
    x, w = tensors(device, dtype)
    dy = leaf(*x.shape, device=device, dtype=dtype)

    def gradients(module: Any, dtype: torch.dtype) -> tuple[Tensor, ...]:
        return torch.autograd.grad(norm(module, x.to(dtype), w.to(dtype)), (x, w), dy.to(dtype), create_graph=True)

    assert_same_function(lambda: gradients(ours, dtype), lambda: gradients(functional, torch.float64), [x, w, dy])


@pytest.mark.parametrize("vectorize", [False, True])
def test_a_hessian(vectorize: bool) -> None:
    x, w = torch.randn(2, 8)

    def hessian(module: Any, x: Tensor) -> Tensor:
        loss = lambda x: module.layer_norm(x, (8,), w.to(x.dtype)).pow(3).sum()  # noqa: E731
        return torch.autograd.functional.hessian(loss, x, vectorize=vectorize)

    assert_near(hessian(ours, x), hessian(functional, x.double()))


def test_transforms_go_to_pytorch() -> None:
    x, tangent = torch.randn(2, 3, 8)

    def derivatives(module: Any) -> list[Tensor]:
        with forward_ad.dual_level():
            forward = forward_ad.unpack_dual(module.layer_norm(forward_ad.make_dual(x, tangent), (8,))).tangent
        return [forward, torch.vmap(torch.func.grad(lambda row: module.layer_norm(row, (8,))[0]))(x)]

    torch.testing.assert_close(derivatives(ours), derivatives(functional), rtol=0, atol=0)


def test_gradients_that_have_no_memory() -> None:
    x, seeds = leaf(2, 8, device="cpu"), torch.randn(3, 2, 8)

    def gradients(module: Any) -> list[tuple[Tensor, ...]]:
        lazy_zeros = torch.autograd.grad(module.layer_norm(x, (8,)).sgn().sum(), x)
        return [lazy_zeros, torch.autograd.grad(module.layer_norm(x, (8,)), x, seeds, is_grads_batched=True)]

    torch.testing.assert_close(gradients(ours), gradients(functional))


def test_changing_x_before_the_backward_pass_raises() -> None:
    x = leaf(2, 8, device="cpu") * 2
    y = ours.layer_norm(x, (8,))
    x.add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


@each_norm
def test_compiles_whole_for_any_batch(norm: Any, device: str) -> None:
    torch.compiler.reset()
    compiled = torch.compile(lambda x, w: norm(ours, x, w), fullgraph=True, dynamic=True, backend="aot_eager")
    x, w = tensors(device)
    for batch in (x, x[:3].contiguous(memory_format=torch.channels_last)):
        assert_same_function(lambda b=batch: compiled(b, w), lambda b=batch: norm(ours, b, w), [batch, w])


def test_tracers_see_the_operator() -> None:
    x, other = torch.randn(2, 3, 8)
    graph = torch.fx.experimental.proxy_tensor.make_fx(lambda x: ours.layer_norm(x, (8,)))(x)
    assert "mvnorm.normalize" in graph.code
    assert_near(graph(other), functional.layer_norm(other, (8,)))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_what_has_no_plain_rows_goes_to_pytorch() -> None:
    nested = torch.nested.nested_tensor([torch.randn(2, 8), torch.randn(3, 8)])
    weight, bias = torch.randn(2, 8)
    assert_close(*[module.layer_norm(nested, (8,), weight, bias).unbind() for module in (ours, functional)])
    nine_axes = torch.randn([2] * 9)
    assert torch.equal(ours.layer_norm(nine_axes, (2,)), functional.layer_norm(nine_axes, (2,)))
    assert ours.layer_norm(torch.empty(3, 8, device="meta"), (8,)).is_meta
    traced = torch.fx.symbolic_trace(lambda x: ours.layer_norm(x, x.shape[1:]))
    assert "functional.layer_norm" in traced.code


@pytest.mark.parametrize(
    "arguments", [((4,),), ((3, 3, 8),), ((),), ((8,), torch.ones(1)), ((8,), None, torch.ones(3, 8))], ids=str
)
def test_shapes_that_do_not_fit_raise_pytorchs_error(arguments: tuple[Any, ...]) -> None:
    with pytest.raises(RuntimeError, match="normalized_shape"):
        ours.layer_norm(torch.ones(3, 8), *arguments)
