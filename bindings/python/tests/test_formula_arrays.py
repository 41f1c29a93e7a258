"""`mvnorm.evaluate` on each library's arrays, against NumPy in f64."""

import importlib
import os
from contextlib import suppress
from typing import Any

import numpy as np
import pytest
import torch
from exact import assert_near

import mvnorm

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

CUPY, JAX = (pytest.param(name, marks=pytest.mark.gpu) for name in ("cupy", "jax.numpy"))


def random(*shape: int) -> np.ndarray:
    return torch.randn(shape).numpy()


def rms(x: np.ndarray, axis: int = -1) -> np.ndarray:
    x = x.astype(np.float64)
    return x / np.sqrt((x * x).mean(axis, keepdims=True) + 1e-5)


def assert_right(result: Any, wanted: np.ndarray) -> None:
    assert_near(torch.from_dlpack(result).cpu(), torch.tensor(wanted))


@pytest.mark.parametrize("name", ["numpy", "torch", "array_api_strict", CUPY, JAX])
def test_results_are_of_the_inputs_kind(name: str) -> None:
    library = importlib.import_module(name)
    host = {"x": random(2, 3, 32), "keep": random(3, 32) > -1, "w": random(32), "shift": np.array(2, np.float32)}
    text = "sum = x * keep / rate + shift; y = rms(sum) * w; top = amax(sum, 16); level = mean(sum)"
    inputs = {key: library.asarray(array) for key, array in host.items()}
    results = mvnorm.evaluate(text, inputs | {"rate": 0.75})

    total = host["x"].astype(np.float64) * host["keep"] / 0.75 + 2
    top = abs(total).reshape(2, 3, 2, 16).max(-1)
    wanted = {"sum": total, "y": rms(total) * host["w"], "top": top, "level": total.mean(-1, keepdims=True)}
    assert list(results) == list(wanted)
    assert mvnorm.evaluate("q = rms(x) as i8", {"x": inputs["x"]})["q"].dtype == library.int8
    for key, result in results.items():
        assert type(result) is type(inputs["x"])
        assert result.dtype == library.float32
        assert_right(result, wanted[key])


@pytest.mark.parametrize("name", ["numpy", CUPY])
def test_results_lie_in_the_order_of_the_first_whole_input(name: str) -> None:
    library, host = importlib.import_module(name), random(2, 5, 7, 12)
    x = library.asarray(host)[..., :6].transpose(0, 3, 1, 2)
    y = mvnorm.evaluate("y = w * rms(x)", {"w": library.ones((6, 1, 1), "f4"), "x": x}, axes=1)["y"]
    assert y.transpose(0, 2, 3, 1).flags.c_contiguous
    assert_right(y, rms(host[..., :6].transpose(0, 3, 1, 2), 1))


@pytest.mark.parametrize("name", ["numpy", CUPY])
def test_views_of_a_packed_buffer_are_written_in_place(name: str) -> None:
    host = random(5, 3, 2, 16)
    packed = importlib.import_module(name).array(host)
    q, k = packed[:, 0], packed[:, 1]
    results = mvnorm.evaluate("q2 = rms(q); k2 = rms(k) + q", {"q": q, "k": k}, out={"q2": q, "k2": k})
    assert results["q2"] is q and results["k2"] is k
    assert_right(packed, np.stack([rms(host[:, 0]), rms(host[:, 1]) + host[:, 0], host[:, 2]], 1))
    assert packed[:, 2].tolist() == host[:, 2].tolist()


@pytest.mark.parametrize("axes", [-1, 0, (0, 1)])
def test_columns_lie_apart_whatever_the_sets_and_broadcasts(axes: Any) -> None:
    packed, table = random(2, 5, 3, 16), random(5, 1)
    inputs, text = {"x": packed[:, :, 0], "t": table}, "y = rms(x) * t"
    wanted = packed.copy()
    wanted[:, :, 1] = mvnorm.evaluate(text, inputs, axes=axes)["y"]
    mvnorm.evaluate(text, inputs, axes=axes, out={"y": packed[:, :, 1]})
    assert packed.tolist() == wanted.tolist()
    with pytest.raises(mvnorm.Error, match="y overlaps x"):
        mvnorm.evaluate(text, inputs, axes=axes, out={"y": packed.reshape(2, 5, 48)[..., 15:31]})


def test_an_accepted_output_shares_no_element_with_an_input() -> None:
    rng, memory, accepted = np.random.default_rng(0), random(400), 0
    for _ in range(3000):
        x, y = (
            np.lib.stride_tricks.as_strided(
                memory[rng.integers(30) :], (2, 3, 2), 4 * rng.choice([1, 2, 4, 8, 12, 24], 3)
            )
            for _ in range(2)
        )
        with suppress(mvnorm.Error):
            mvnorm.evaluate("y = rms(x)", {"x": x}, out={"y": y})
            assert x.__array_interface__["data"] == y.__array_interface__["data"] or not np.shares_memory(x, y)
            accepted += np.may_share_memory(x, y)
    assert accepted > 100


def test_pytorchs_tensors_do_not_mix_with_other_arrays() -> None:
    with pytest.raises(mvnorm.Error, match="y is PyTorch's"):
        mvnorm.evaluate("y = rms(x)", {"x": random(2, 8)}, out={"y": torch.ones(2, 8)})
    with pytest.raises(mvnorm.Error, match="one library"):
        mvnorm.normalize(random(2, 8), scale=torch.ones(8, requires_grad=True))


def test_numpys_scalars_and_awkward_arrays_are_inputs() -> None:
    x, w = random(3, 8)[::-1], random(8).astype(">f4")
    y = mvnorm.evaluate("y = on * gain * rms(x) * w", {"on": np.True_, "gain": np.float64(3), "x": x, "w": w})["y"]
    assert_right(y, 3 * rms(x) * w)


def read_only() -> np.ndarray:
    array = np.zeros((4, 8), np.float32)
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (read_only(), "y is read-only"),
        (importlib.import_module("array_api_strict").asarray(read_only()), "y is read-only"),
        (np.zeros((4, 8), np.float32)[::-1], "y has a negative stride"),
        (np.zeros((4, 8), ">f4"), "foreign byte order"),
        (np.zeros((4, 8), np.float16), r"y is f16 of shape \[4, 8\], but the formula gives f32"),
        (np.zeros((5, 8), np.float32), r"y is f32 of shape \[5, 8\], but .* \[4, 8\]"),
        (np.zeros((1, 8), np.float32), r"shape \[1, 8\], but"),
        (np.zeros((1, 4, 8), np.float32), r"shape \[1, 4, 8\], but"),
        (np.zeros(32, np.float32), r"shape \[32\], but"),
        (np.lib.stride_tricks.as_strided(np.zeros(32, np.float32), (4, 8), (4, 4)), "y has strides that .* overlap"),
    ],
)
def test_a_bad_output_is_refused_before_anything_is_written(y: Any, message: str) -> None:
    text, inputs, first = "first = x + 1; y = rms(x)", {"x": random(4, 8)}, np.zeros((4, 8), np.float32)
    # The operation that this leaves in the cache must not serve the next call.
    mvnorm.evaluate(text, inputs)
    with pytest.raises(mvnorm.Error, match=message):
        mvnorm.evaluate(text, inputs, out={"first": first, "y": y})
    assert not first.any()


@pytest.mark.gpu
def test_an_array_of_jax_is_not_written() -> None:
    x = importlib.import_module("jax.numpy").ones((2, 8))
    with pytest.raises(mvnorm.Error, match="y is read-only"):
        mvnorm.evaluate("y = rms(x)", {"x": x}, out={"y": x})


@pytest.mark.parametrize("name", ["numpy", "torch"])
@pytest.mark.parametrize(
    ("text", "changes", "kind", "message"),
    [
        ("y = rms(x) * * w", {}, mvnorm.Error, "column 14"),
        (b"y = rms(x) * w", {}, TypeError, "the formula is a bytes"),
        ("y = rms(x) * w + b", {}, mvnorm.Error, "b is an input of the formula, and is missing"),
        ("y = rms(x)", {}, mvnorm.Error, "inputs has 'w', which is none of x"),
        ("y = rms(x) * w", {"w": np.ones(8)}, mvnorm.Error, "w cannot be float64"),
        ("y = rms(x) * w", {"w": np.ones(7, "f4")}, mvnorm.Error, r"w of shape \[7\] does not broadcast"),
        ("y = rms(x) * w", {"w": None}, TypeError, "w is a NoneType"),
        ("y = rms(x) * w", {"x": 1}, mvnorm.Error, "every input is a number"),
        ("y = rms(x) * w / amax(x, 16)", {}, mvnorm.Error, "blocks of 16 do not divide"),
    ],
)
def test_mistakes(name: str, text: Any, changes: dict[str, Any], kind: type[Exception], message: str) -> None:
    convert, inputs = importlib.import_module(name).asarray, {"x": random(4, 8), "w": 2.0} | changes
    with pytest.raises(kind, match=message):
        mvnorm.evaluate(text, {key: convert(it) if isinstance(it, np.ndarray) else it for key, it in inputs.items()})


def test_mistakes_in_the_keywords_and_the_types() -> None:
    x = random(4, 8)
    with pytest.raises(mvnorm.Error, match="out has 'x', which is none of y"):
        mvnorm.evaluate("y = rms(x)", {"x": x}, out={"x": x})
    with pytest.raises(TypeError, match="out is a ndarray; pass a mapping"):
        mvnorm.evaluate("y = rms(x)", {"x": x}, out=x)
    with pytest.raises(mvnorm.Error, match="both axes and groups"):
        mvnorm.evaluate("y = rms(x)", {"x": x}, axes=1, groups=2)
    with pytest.raises(mvnorm.Error, match="y is float8_e5m2, which array_api_strict lacks"):
        mvnorm.evaluate("y = rms(x) as f8e5m2", {"x": importlib.import_module("array_api_strict").asarray(x)})
