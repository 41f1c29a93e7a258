"""`mvnorm.normalize` on each library's arrays."""

import importlib
import os
import subprocess
import sys
from typing import Any

import exact
import numpy as np
import pytest
import torch

import mvnorm

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

LIBRARIES = ["numpy", "torch", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("cupy", "jax.numpy"))]


def random(*shape: int) -> np.ndarray:
    return torch.randn(shape).numpy()


def assert_right(y: Any, x: np.ndarray, **options: Any) -> None:
    wanted = exact.normalize(torch.tensor(x.tolist()), **options)
    exact.assert_near(torch.tensor(y.tolist()), wanted)


@pytest.mark.parametrize("name", LIBRARIES)
def test_results_are_of_xs_kind(name: str) -> None:
    library, host = importlib.import_module(name), [random(2, 4, 8), random(2, 4, 8), random(4)]
    x, residual, scale = map(library.asarray, host)
    y, total = mvnorm.normalize(x, groups=2, residual=residual, scale=scale, activation="gelu")
    assert type(y) is type(total) is type(x)
    assert y.device == x.device
    assert total.tolist() == (host[0] + host[1]).tolist()
    assert_right(y, host[0] + host[1], groups=2, scale=torch.tensor(host[2]), activation="gelu")
    assert mvnorm.normalize(x, out_dtype=library.float16).dtype == library.float16
    assert mvnorm.normalize(x[:0]).shape == (0, 4, 8)


@pytest.mark.parametrize("name", LIBRARIES)
def test_a_set_that_needs_a_workspace(name: str) -> None:
    library = importlib.import_module(name)
    y = mvnorm.normalize(library.tile(library.asarray([3.0, 5.0], dtype=library.float32), (1 << 22,)), eps=0)
    assert float(abs(y[::2] + 1).max()) < 1e-5 and float(abs(y[1::2] - 1).max()) < 1e-5


@pytest.mark.parametrize(
    "view",
    [
        np.asfortranarray,
        lambda x: x[::2, 1:],
        lambda x: x[::-1, ::-1],
        lambda x: np.broadcast_to(x[0], (3, 8)),
        lambda x: x.astype(">f4"),
        lambda x: np.frombuffer(b"." + x.tobytes(), x.dtype, offset=1),
    ],
    ids=["fortran", "gaps", "reversed", "read-only", "big-endian", "misaligned"],
)
def test_numpy_views(view: Any) -> None:
    x = view(random(5, 8))
    assert_right(mvnorm.normalize(x), x)


def test_quantized() -> None:
    x = np.array([[1, 3], [8, 4]], np.float32)
    y, row_scale = mvnorm.normalize(x, eps=0, out_dtype=np.int8)
    assert (y.tolist(), row_scale.shape) == ([[-127, 127], [127, -127]], (2, 1))
    assert mvnorm.normalize(x, eps=0, out_dtype="int8", out_scale=np.float32(0.5)).tolist() == [[-2, 2], [2, -2]]


def test_mistakes() -> None:
    with pytest.raises(mvnorm.Error, match="f64"):
        mvnorm.normalize(np.zeros((2, 2)))
    for call in ({"x": [1.0]}, {"x": random(2), "scale": 2.0}, {"x": np.ma.masked_array(random(2))}):
        with pytest.raises(TypeError, match="array"):
            mvnorm.normalize(**call)


@pytest.mark.parametrize("name", [*LIBRARIES, "array_api_strict"])
@pytest.mark.parametrize(("shape", "sets", "count"), [((6, 0), {}, 6), ((2, 3, 0), {"axes": -1}, 6), ((0, 6), {}, 0)])
def test_the_scale_of_an_empty_set_is_one(name: str, shape: tuple[int, ...], sets: dict[str, int], count: int) -> None:
    library = importlib.import_module(name)
    _, scales = mvnorm.normalize(library.zeros(shape, dtype=library.float32), out_dtype=library.int8, **sets)
    assert [float(scale) for scale in library.reshape(scales, (count,))] == [1.0] * count


@pytest.mark.parametrize("name", ["x", "scale", "bias", "residual", "out_scale"])
def test_a_masked_array_is_refused(name: str) -> None:
    with pytest.raises(TypeError, match=f"{name} is a masked array"):
        mvnorm.normalize(**{"x": random(2, 1), name: np.ma.masked_array(random(1), True)}, out_dtype=np.int8)


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor])
@pytest.mark.parametrize("axes", [np.int64(1), np.array(1), np.array([1]), [np.int8(-2)], torch.tensor(1)], ids=repr)
def test_axes_are_any_integers(axes: Any, convert: Any) -> None:
    x = random(2, 4, 8)
    assert_right(mvnorm.normalize(convert(x), axes=axes), x, axes=[1])


@pytest.mark.parametrize("axes", [1.0, "1", [0.5]], ids=repr)
def test_axes_are_nothing_else(axes: Any) -> None:
    with pytest.raises(TypeError, match="pass an integer"):
        mvnorm.normalize(random(2, 4), axes=axes)


@pytest.mark.parametrize("name", [*LIBRARIES, "array_api_strict"])
@pytest.mark.parametrize("keyword", ["out_dtype", "sum_dtype"])
@pytest.mark.parametrize("dtype", ["f16", "f32", "bf16", "i8", complex])
def test_a_type_must_be_the_librarys(name: str, keyword: str, dtype: object) -> None:
    x = importlib.import_module(name).asarray(random(2, 4))
    with pytest.raises(mvnorm.Error, match=f"{keyword} is {dtype!r}; pass one of {name}'s own float16"):
        mvnorm.normalize(x, residual=x, **{keyword: dtype})


def test_a_type_that_numpy_cannot_export() -> None:
    with pytest.raises(mvnorm.Error, match="an array of object"):
        mvnorm.normalize(np.ones(4, object))


@pytest.mark.parametrize("version", ["2022.12", "2024.12"])
def test_a_library_with_only_the_array_api(version: str) -> None:
    strict, host = importlib.import_module("array_api_strict"), random(2, 4, 8)
    with strict.ArrayAPIStrictFlags(api_version=version):
        x = strict.asarray(host)
        results = [*mvnorm.normalize(x, residual=x, scale=x), *mvnorm.normalize(x, out_dtype=strict.int8)]
    wanted = [*mvnorm.normalize(host, residual=host, scale=host), *mvnorm.normalize(host, out_dtype=np.int8)]
    for result, same in zip(results, wanted, strict=True):
        assert type(result) is type(x)
        np.testing.assert_array_equal(np.from_dlpack(result), same, strict=True)


class BeforeVersions(np.ndarray):
    """Exports as old releases of CuPy and NumPy do."""

    def __dlpack__(self, stream: int | None = None) -> object:
        return super().__dlpack__(stream=stream)


def test_a_library_from_before_dlpack_had_versions() -> None:
    x = random(2, 8)
    assert_right(mvnorm.normalize(x.view(BeforeVersions)), x)


def test_an_old_pytorch_is_named() -> None:
    run_script(
        "import pytest, types\n"
        "sys.modules['torch'] = types.SimpleNamespace(__version__='2.9.1+cu128')\n"
        "with pytest.raises(ImportError, match='needs PyTorch 2.11 or later, and this is 2.9.1'):\n"
        "    import mvnorm.torch"
    )


def run_script(script: str) -> None:
    subprocess.run([sys.executable, "-c", f"import sys, numpy, mvnorm\n{script}"], check=True, timeout=60)


def test_pytorch_is_not_needed() -> None:
    run_script("mvnorm.normalize(numpy.ones(4, 'f4')); assert 'torch' not in sys.modules")


def test_a_forked_child_has_threads_of_its_own() -> None:
    run_script(
        "import multiprocessing\n"
        "x = numpy.random.rand(512, 4096).astype('f4')\n"
        "y = mvnorm.normalize(x)\n"
        "with multiprocessing.get_context('fork').Pool(1) as pool:\n"
        "    assert (pool.apply_async(mvnorm.normalize, (x,)).get(30) == y).all()"
    )
