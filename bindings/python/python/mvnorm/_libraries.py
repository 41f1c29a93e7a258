"""How each array library allocates, exports and orders its work. None is imported until one of its arrays is met."""

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from mvnorm import _native
from mvnorm._options import wrong_dtype

# DLPack's numbers for the CPU and for CUDA's default stream.
_CPU = 1
_DEFAULT_STREAM = 1

_RESULT_TYPES = ("float16", "bfloat16", "float32", "int8", "float8_e4m3fn", "float8_e5m2")


class Standard:
    """A library of the array API standard, such as JAX. Its stream is unknown, so a call waits for its own work."""

    waits = True

    def __init__(self, x: Any, namespace: Any) -> None:
        self.x, self.namespace = x, namespace

    def dtype(self, keyword: str, given: object) -> object:
        """The type that a keyword asks for. Libraries that have `dtype` take many spellings, and the rest a name."""
        try:
            name = self.namespace.dtype(given).name if hasattr(self.namespace, "dtype") else None
        except TypeError:
            raise wrong_dtype(keyword, given, self.namespace.__name__) from None
        if name in _RESULT_TYPES:
            return given
        if name is None:
            for known in _RESULT_TYPES:
                dtype = getattr(self.namespace, known, None)
                if dtype is not None and (given == known if isinstance(given, str) else given == dtype):
                    return dtype
        raise wrong_dtype(keyword, given, self.namespace.__name__)

    def type_name(self, dtype: Any) -> str:
        """The standard gives types no names."""
        if hasattr(dtype, "name"):
            return str(dtype.name)
        known = (name for name in (*_RESULT_TYPES, "bool", "uint8") if dtype == getattr(self.namespace, name, name))
        return next(known, str(dtype).rpartition(".")[2])

    def named_type(self, output: str, name: str) -> object:
        """The type that a formula gives an output."""
        try:
            return self.dtype(output, name)
        except _native.Error:
            library = self.namespace.__name__
            raise _native.Error(f"{output} is {name}, which {library} lacks; end it with another `as`") from None

    def is_quantized(self, dtype: Any) -> bool:
        """The standard gives types no size, and has no fp8."""
        return bool(dtype.itemsize == 1 if hasattr(dtype, "itemsize") else dtype == self.namespace.int8)

    def on_device(self) -> AbstractContextManager[object]:
        return nullcontext()

    def empty(self, shape: Sequence[int], dtype: object) -> Any:
        return self.namespace.empty(shape, dtype=dtype, device=self.x.device)

    def empty_in_order(self, shape: Sequence[int], dtype: object, order: Sequence[int]) -> Any:
        """`order` has the axes as they lie in memory, from the outermost. The standard has no say in that."""
        return self.empty(shape, dtype)

    def stream(self) -> int:
        return _DEFAULT_STREAM

    def export(self, array: Any) -> object:
        if not hasattr(array, "__dlpack__"):
            raise TypeError(f"expected an array that supports DLPack, not {type(array).__name__}")
        stream = None if array.__dlpack_device__()[0] == _CPU else self.stream()
        try:
            return array.__dlpack__(stream=stream, max_version=(1, 0))
        except (TypeError, ValueError):
            # A library from before DLPack 1.0 refuses the keyword.
            return array.__dlpack__(stream=stream)

    def native(self) -> _native.Library:
        def workspace(_x: object, size: int) -> object:
            return self.empty((size,), self.namespace.uint8)

        return _native.Library(self.export, lambda _: self.stream(), workspace, waits=self.waits)


class Strided(Standard):
    """A library whose transposes are views."""

    def empty_in_order(self, shape: Sequence[int], dtype: object, order: Sequence[int]) -> Any:
        array, places = self.empty([shape[axis] for axis in order], dtype), list(map(order.index, range(len(order))))
        return array if places == sorted(places) else array.transpose(places)


class NumPy(Strided):
    """An input that the runtime cannot address is copied. Outputs are made, or checked, so that none is."""

    def empty(self, shape: Sequence[int], dtype: object) -> Any:
        return self.namespace.empty(shape, self.namespace.dtype(dtype).newbyteorder("="))

    def export(self, array: Any) -> object:
        numpy = self.namespace
        if isinstance(array, numpy.generic):
            array = numpy.asarray(array)
        if isinstance(array, numpy.ndarray) and not _is_addressable(array):
            array = array.astype(array.dtype.newbyteorder("="), order="C")
        try:
            return super().export(array)
        except BufferError as refusal:
            if not isinstance(array, numpy.ndarray):
                raise _native.Error(
                    f"cannot read a {type(array).__name__}: {refusal}; pass arrays of one library"
                ) from None
            message = f"NumPy {numpy.__version__} cannot export an array of {array.dtype}: {refusal}"
            raise _native.Error(f"{message}; use f16 or f32, and NumPy 2.1 or later") from None


class CuPy(Strided):
    """Work is queued on the current stream."""

    waits = False

    def on_device(self) -> AbstractContextManager[object]:
        device: AbstractContextManager[object] = self.namespace.cuda.Device(self.x.device.id)
        # Leaving a device makes a primary context current, in place of a green one.
        return nullcontext() if device == self.namespace.cuda.Device() else device

    def empty(self, shape: Sequence[int], dtype: object) -> Any:
        return self.namespace.empty(shape, dtype)

    def stream(self) -> int:
        return int(self.namespace.cuda.get_current_stream().ptr) or _DEFAULT_STREAM


def _is_addressable(array: Any) -> bool:
    return bool(array.flags.aligned and array.dtype.isnative and min(array.strides, default=0) >= 0)


def is_instance(x: object, module: str, name: str) -> bool:
    return isinstance(x, getattr(sys.modules.get(module), name, ()))


def check_array(name: str, array: Any) -> None:
    """Refuses what DLPack would describe wrongly."""
    if not hasattr(array, "shape"):
        raise TypeError(f"{name} is a {type(array).__name__}; pass an array")
    if is_instance(array, "numpy.ma", "MaskedArray"):
        raise TypeError(f"{name} is a masked array, whose mask would be ignored; fill it first")
    if is_instance(array, "torch", "Tensor") and array.numel():
        last = sum((size - 1) * stride for size, stride in zip(array.shape, array.stride(), strict=True))
        is_freed = (array.storage_offset() + last + 1) * array.element_size() > array.untyped_storage().nbytes()
        if is_freed or array.is_neg():
            raise _native.Error(f"{name}'s storage is freed or negated lazily; pass a tensor that holds its values")


def check_output(name: str, array: Any) -> None:
    """Refuses what DLPack would let be written, though it must not be or is only a copy."""
    check_array(name, array)
    if is_instance(array, "torch", "Tensor"):  # Autograd would not learn of the write.
        raise _native.Error(f"{name} is PyTorch's, and the inputs are not; pass arrays of one library")
    is_numpy = is_instance(array, "numpy", "ndarray")
    if is_instance(array, "jax", "Array") or (is_numpy and not array.flags.writeable):
        raise _native.Error(f"{name} is read-only; pass an array that can be written, or leave it out")
    if is_numpy and not _is_addressable(array):
        raise _native.Error(f"{name} has a negative stride, a foreign byte order or a misaligned address; leave it out")


def library_of(name: str, x: Any) -> Standard:
    if is_instance(x, "numpy", "ndarray"):
        return NumPy(x, sys.modules["numpy"])
    if is_instance(x, "cupy", "ndarray"):
        return CuPy(x, sys.modules["cupy"])
    if hasattr(x, "__dlpack_device__") and hasattr(x, "__array_namespace__"):
        return Standard(x, x.__array_namespace__())
    raise TypeError(f"{name} is a {type(x).__name__}; pass an array of NumPy, CuPy, JAX (outside jit) or PyTorch")
