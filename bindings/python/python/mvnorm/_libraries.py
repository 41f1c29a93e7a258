"""How each array library allocates, exports and orders its work. None is imported until one of its arrays is met."""

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from mvnorm import _native

# DLPack's numbers for the CPU and for CUDA's default stream.
_CPU = 1
_DEFAULT_STREAM = 1


class Standard:
    """A library of the array API standard, such as JAX. Its stream is unknown, so a call waits for its own work."""

    waits = True

    def __init__(self, x: Any) -> None:
        self.x = x

    def on_device(self) -> AbstractContextManager[object]:
        return nullcontext()

    def empty(self, shape: Sequence[int], dtype: object) -> Any:
        return self.x.__array_namespace__().empty(shape, dtype=dtype, device=self.x.device)

    def stream(self) -> int:
        return _DEFAULT_STREAM

    def export(self, array: Any) -> object:
        if not hasattr(array, "__dlpack__"):
            raise TypeError(f"expected an array that supports DLPack, not {type(array).__name__}")
        stream = None if array.__dlpack_device__()[0] == _CPU else self.stream()
        return array.__dlpack__(stream=stream, max_version=(1, 0))

    def native(self) -> _native.Library:
        return _native.Library(
            self.export, lambda _: self.stream(), lambda _, size: self.empty((size,), "uint8"), waits=self.waits
        )


class NumPy(Standard):
    """An input that the runtime cannot address is copied. Outputs are made so that none is."""

    def empty(self, shape: Sequence[int], dtype: object) -> Any:
        numpy = sys.modules["numpy"]
        return numpy.empty(shape, numpy.dtype(dtype).newbyteorder("="))

    def export(self, array: Any) -> object:
        numpy = sys.modules["numpy"]
        if isinstance(array, numpy.generic):
            array = numpy.asarray(array)
        if isinstance(array, numpy.ndarray) and not (
            array.flags.aligned and array.dtype.isnative and min(array.strides, default=0) >= 0
        ):
            array = array.astype(array.dtype.newbyteorder("="), order="C")
        return super().export(array)


class CuPy(Standard):
    """Work is queued on the current stream."""

    waits = False

    def on_device(self) -> AbstractContextManager[object]:
        device: AbstractContextManager[object] = sys.modules["cupy"].cuda.Device(self.x.device.id)
        # Leaving a device makes a primary context current, in place of a green one.
        return nullcontext() if device == sys.modules["cupy"].cuda.Device() else device

    def empty(self, shape: Sequence[int], dtype: object) -> Any:
        return sys.modules["cupy"].empty(shape, dtype)

    def stream(self) -> int:
        return int(sys.modules["cupy"].cuda.get_current_stream().ptr) or _DEFAULT_STREAM


def is_instance(x: object, module: str, name: str) -> bool:
    return isinstance(x, getattr(sys.modules.get(module), name, ()))


def library_of(x: object) -> Standard:
    if is_instance(x, "numpy.ma", "MaskedArray"):
        raise TypeError("x is a masked array, whose mask would be ignored; fill it first")
    if is_instance(x, "numpy", "ndarray"):
        return NumPy(x)
    if is_instance(x, "cupy", "ndarray"):
        return CuPy(x)
    if hasattr(x, "__dlpack_device__") and hasattr(x, "__array_namespace__"):
        return Standard(x)
    raise TypeError(f"x is a {type(x).__name__}; pass an array of NumPy, CuPy, JAX (outside jit) or PyTorch")
