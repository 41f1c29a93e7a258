"""`mvnorm.torch.evaluate`, called eagerly, against PyTorch in f64."""

from collections.abc import Callable

import exact
import pytest
import torch
from exact import assert_near
from torch import Tensor

import mvnorm
from mvnorm import _formulas, _native
from mvnorm.torch import evaluate

ROPE = "let n = rms(x) * w; y = n * cos + rotate(n, 8) * sin"
BLOCKS = "let n = rms(x) * w; scales = max(amax(n, 128), 1e-4) / 448; q = (n / scales) as f8e4m3"


def rms(x: Tensor) -> Tensor:
    return exact.normalize(x, mean=False)


def rope(x: Tensor, w: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    n = rms(x) * w
    return n * cos + torch.cat((-n[..., 8:], n[..., :8]), -1) * sin


def rope_inputs(*tokens: int, device: str) -> dict[str, Tensor]:
    """x is the first four heads of a packed projection."""
    packed, (cos, sin) = torch.randn(*tokens, 6, 16, device=device), torch.randn(2, tokens[-1], 1, 16, device=device)
    return {"x": packed[..., :4, :], "w": torch.randn(16, device=device), "cos": cos, "sin": sin}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_transformers_block(device: str, dtype: torch.dtype) -> None:
    h, x = torch.randn(2, 2, 5, 48, device=device, dtype=dtype)
    gate, scale = torch.randn(2, 1, 96, device=device).chunk(2, -1)
    keep = torch.rand(2, 5, 48, device=device) < 0.9
    inputs = {"keep": keep, "h": h, "x": x, "gate": gate, "scale": scale, "shift": torch.tensor(0.5, device=device)}
    text = "sum = keep * x * gate / rate + h; y = norm(sum) * (1 + scale) + shift"
    total, y = evaluate(text, inputs | {"rate": 0.9}, eps=0.1).values()
    assert total.dtype == y.dtype == dtype
    assert_near(total, keep * x.double() * gate / 0.9 + h)
    assert_near(y, exact.normalize(total, eps=0.1) * (1 + scale.double()) + 0.5)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("batch", [1, 3])
def test_groups_keep_the_memory_format(device: str, memory_format: torch.memory_format, batch: int) -> None:
    x = torch.randn(batch, 12, 5, 7, device=device).contiguous(memory_format=memory_format)
    w, time = torch.randn(12, device=device), torch.randn(batch, 12, 1, 1, device=device)
    text = "y = silu(w * norm(time + x)); spread = var(time + x)"
    y, spread = evaluate(text, {"x": x, "w": w, "time": time}, groups=3).values()
    assert y.stride() == x.stride()
    assert_near(y, exact.normalize(x.double() + time, groups=3, scale=w, activation="silu"))
    assert_near(spread, (x.double() + time).reshape(batch, 3, -1).var(-1, correction=0))
    last = {"x": x.movedim(1, -1), "w": w, "time": time.movedim(1, -1)}
    assert_near(evaluate(text, last, groups=3, channel_axis=-1)["y"], y.movedim(1, -1))


def test_shapes_that_no_input_has_whole(device: str) -> None:
    column, row = torch.randn(5, 1, device=device), torch.randn(9, device=device, dtype=torch.float16)
    for axis in 0, 1:
        y = evaluate("y = norm(column * row)", {"column": column, "row": row}, axes=axis)["y"]
        assert y.dtype == torch.float32
        assert_near(y, exact.normalize(column.double() * row, axes=[axis]))
    # Only the second input has the whole shape, whatever becomes of the batch.
    inputs = {"place": torch.randn(5, 9, device=device), "x": row.expand(1, 5, 9)}
    y = evaluate("y = rms(place + x)", inputs)["y"]
    assert y.dtype == torch.float16 and y.is_contiguous()
    assert_near(y, rms(inputs["place"].double() + inputs["x"]))


def test_empty_tensors(device: str) -> None:
    for shape in (0, 3, 8), (2, 0, 8), (2, 3, 0):
        y, top = evaluate("y = rms(x); top = amax(x) + 1", {"x": torch.zeros(shape, device=device)}).values()
        assert y.shape == shape
        assert torch.equal(top, torch.ones(*shape[:2], 1, device=device))


def test_a_misaligned_input_is_copied() -> None:
    x, w = torch.randn(2, 8), torch.frombuffer(bytearray(33), dtype=torch.float32, offset=1)
    assert_near(evaluate("y = rms(x) + w", {"x": x, "w": w})["y"], rms(x))


@pytest.mark.parametrize("batches", [[(5,), (2,), (33,)], [(1, 5), (1, 2), (1, 33)], [(2, 3), (5, 3)]])
def test_a_new_batch_prepares_nothing(device: str, batches: list[tuple[int, ...]]) -> None:
    _native.clear_cache()
    for tokens in batches:
        inputs = rope_inputs(*tokens, device=device)
        y = evaluate(ROPE, inputs)["y"]
        assert y.is_contiguous()
        assert_near(y, rope(**inputs))
        assert _native.cached_operations() == 1


def test_a_new_number_prepares_and_parses_nothing(device: str) -> None:
    _native.clear_cache()
    _formulas.parse.cache_clear()
    for rows, gain in (1, 2.5), (7, -3), (4, True):
        x = torch.randn(rows, 8, device=device)
        assert_near(evaluate("y = rms(x) * gain", {"x": x, "gain": gain})["y"], rms(x) * gain)
    assert _native.cached_operations() == _formulas.parse.cache_info().misses == 1


def test_a_batch_that_does_not_fit_meets_no_prepared_operation(device: str) -> None:
    inputs = rope_inputs(5, device=device)
    evaluate(ROPE, inputs)
    with pytest.raises(mvnorm.Error, match=r"cos of shape \[6, 1, 16\] does not broadcast"):
        evaluate(ROPE, inputs | {"cos": torch.zeros(6, 1, 16, device=device)})


def test_outputs_replace_inputs(device: str) -> None:
    x, h = torch.randn(6, 40, device=device), torch.randn(6, 40, device=device)
    total = x.double() + h
    results = evaluate("sum = x + h; y = rms(sum); top = amax(sum)", {"x": x, "h": h}, out={"y": x, "sum": h})
    assert results["y"] is x and results["sum"] is h
    assert_near(h, total)
    assert_near(x, rms(total))
    assert_near(results["top"], total.abs().amax(-1, keepdim=True))


@pytest.mark.parametrize("tokens", [(1,), (7,), (2, 3)])
def test_outputs_go_into_a_packed_buffer(device: str, tokens: tuple[int, ...]) -> None:
    packed = torch.randn(*tokens, 3, 4, 16, device=device)
    (q, k, v), before = packed.unbind(-3), packed.clone().unbind(-3)
    evaluate("q2 = rms(q); k2 = rms(k) + v", {"q": q, "k": k, "v": v}, out={"q2": q, "k2": k})
    assert_near(q, rms(before[0]))
    assert_near(k, rms(before[1]) + before[2])
    assert torch.equal(v, before[2])
    evaluate("y = norm(v)", {"v": v}, out={"y": q})
    assert_near(q, exact.normalize(v))


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        (lambda buffer: {"y": buffer[1:]}, "y overlaps x"),
        (lambda buffer: {"y": buffer[:8].T}, "y cannot replace x in place"),
        (lambda buffer: {"y": buffer[:8], "z": buffer[:8]}, "overlaps"),
        (lambda buffer: {"y": buffer[8].expand(8, 8)}, "y has strides that make its elements overlap"),
    ],
)
def test_other_overlaps_are_refused(device: str, outputs: Callable[[Tensor], dict[str, Tensor]], message: str) -> None:
    buffer = torch.randn(9, 8, device=device)
    before = buffer.clone()
    with pytest.raises(mvnorm.Error, match=message):
        evaluate("y = rms(x); z = norm(x)", {"x": buffer[:8]}, out=outputs(buffer))
    assert torch.equal(buffer, before)


def test_a_freed_output_is_refused(device: str) -> None:
    x, y = torch.randn(4, 8, device=device), torch.empty(4, 8, device=device)
    y.untyped_storage().resize_(16)
    with pytest.raises(mvnorm.Error, match="y needs 128 bytes, but its storage has 16"):
        evaluate("y = rms(x)", {"x": x}, out={"y": y})


def quantized(x: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
    """With column-major scales."""
    scales = x.new_empty(x.shape[1] // 128, len(x), dtype=torch.float32).T
    return evaluate(BLOCKS, {"x": x, "w": w}, out={"scales": scales})["q"], scales


def test_blocks_with_column_major_scales(device: str) -> None:
    x, w = torch.randn(12, 384, device=device), torch.randn(384, device=device)
    (q, scales), wanted = quantized(x, w), rms(x) * w
    assert q.dtype == torch.float8_e4m3fn
    assert_near(scales, wanted.unflatten(1, (-1, 128)).abs().amax(-1) / 448)
    steps = scales.double().repeat_interleave(128, 1)
    # Half a unit in the last of three places, or half the least subnormal.
    assert ((q.double() * steps - wanted).abs() <= wanted.abs() / 16 + steps / 1024).all()


@pytest.mark.gpu
def test_block_fp8_goes_into_the_scaled_matmul() -> None:
    """cuBLAS wants rows and blocks in fours. PyTorch has these scales on Hopper, from CUDA 12.9."""
    rows, depth, columns = 260, 1024, 384
    x = torch.randn(rows, depth, device="cuda", dtype=torch.bfloat16)
    # Scales that differ between blocks and between rows, so that a wrong order shows.
    x *= torch.rand(rows, depth // 128, device="cuda").mul(4).exp().repeat_interleave(128, 1)
    w, weights = torch.randn(depth, device="cuda"), torch.randn(columns, depth, device="cuda").to(torch.float8_e4m3fn)
    weight_scales = torch.rand(columns // 128, depth // 128, device="cuda") + 0.5

    q, scales = quantized(x, w)
    product = torch._scaled_mm(q, weights.T, scales, weight_scales.T, out_dtype=torch.bfloat16)

    matrix = (weights.double() * weight_scales.repeat_interleave(128, 0).repeat_interleave(128, 1)).T
    assert_near(product, (q.double() * scales.repeat_interleave(128, 1)) @ matrix)
    assert_near(product, (rms(x) * w) @ matrix, 1 / 16)


@pytest.mark.gpu
def test_a_graph_replays_a_formula() -> None:
    inputs, graph = rope_inputs(9, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = evaluate(ROPE, inputs)["y"]
    _native.clear_cache()
    inputs["x"].normal_()
    graph.replay()
    assert_near(y, rope(**inputs))


def test_calls_that_can_have_no_gradient_say_so(device: str) -> None:
    inputs = {"x": torch.randn(3, 8, device=device), "w": exact.leaf(8, device=device)}
    with pytest.raises(mvnorm.Error, match="a call with out has no gradient"):
        evaluate("y = rms(x) * w", inputs, out={"y": inputs["x"]})
    with pytest.raises(mvnorm.Error, match="forward-mode"):
        torch.func.jvp(lambda x: evaluate("y = rms(x)", {"x": x})["y"], (inputs["x"],), (inputs["x"],))
    with torch.no_grad():
        assert not evaluate("y = rms(x) * w", inputs)["y"].requires_grad


def test_autograd_notices_that_a_saved_tensor_was_written(device: str) -> None:
    x = torch.randn(3, 8, device=device)
    loss = (x * exact.leaf(8, device=device)).sum()
    evaluate("y = rms(x)", {"x": x}, out={"y": x})
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
