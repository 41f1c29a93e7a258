"""Checks that run in a process whose driver is the stand-in, on arrays that claim to be on a GPU."""

import ctypes
import mmap
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import mvnorm
from mvnorm import _native
from mvnorm._options import Options

DRIVER = ctypes.CDLL("libcuda.so.1")
DRIVER.new_context.restype = ctypes.pythonapi.PyCapsule_GetPointer.restype = ctypes.c_void_p

# Where a versioned DLPack tensor has its device, and the number of CUDA's kind.
DEVICE_OFFSET, CUDA = 40, 2
# A whole H100 gives four rows of these lengths clusters of 16, and a cooperative launch.
CLUSTERED, COOPERATIVE = 1 << 16, 1 << 22


class Launched(NamedTuple):
    context: int
    largest_cluster: int
    cooperative: int
    dependent: int


def on_gpu(stream: int = 0, gpu: int = 0) -> _native.Library:
    def export(array: Any) -> object:
        capsule = (array if isinstance(array, np.ndarray) else array.detach()).__dlpack__(max_version=(1, 0))
        address = ctypes.pythonapi.PyCapsule_GetPointer(ctypes.py_object(capsule), b"dltensor_versioned")
        (ctypes.c_int * 2).from_address(address + DEVICE_OFFSET)[:] = CUDA, gpu
        return capsule

    return _native.Library(export, lambda _: stream, lambda _, size: np.empty(size, np.uint8))


def normalize(width: int, stream: int = 0, gpu: int = 0) -> Launched:
    seen, before = (ctypes.c_size_t * 4).in_dll(DRIVER, "LAUNCHED"), current()
    seen[:] = [0] * 4
    x, y = np.empty((2, 4, width), np.float16)
    on_gpu(stream, gpu).run("normalize", Options(), {"x": x, "y": y})
    assert current() == before
    return Launched(*seen)


def compile_a_kernel_for_each(widths: Iterable[int]) -> None:
    """A weight makes a width the model's, and so a constant of the kernel."""
    for width in widths:
        x, y = np.empty((2, 2, width), np.float16)
        on_gpu().run("normalize", Options(), {"x": x, "scale": x[0], "y": y})


def new_context(multiprocessors: int, largest_cluster: int, reused: int | None = None) -> int:
    """A green context, or with no multiprocessors an ordinary one. It is also its own stream."""
    return DRIVER.new_context(multiprocessors, largest_cluster, ctypes.c_void_p(reused))


def primary(gpu: int) -> int | None:
    context = ctypes.c_void_p()
    DRIVER.cuDevicePrimaryCtxRetain(ctypes.byref(context), gpu)
    return context.value


def current() -> int | None:
    context = ctypes.c_void_p()
    DRIVER.cuCtxGetCurrent(ctypes.byref(context))
    return context.value


def set_current(context: int | None) -> None:
    DRIVER.cuCtxSetCurrent(ctypes.c_void_p(context))


def default_streams_are_those_of_the_current_context() -> None:
    for context in primary(0), new_context(16, 8), new_context(0, 0):
        set_current(context)
        assert [normalize(64, stream).context for stream in (0, 1, 2)] == [context] * 3
        assert normalize(64, gpu=1).context == primary(1)
        _native.clear_cache()
        assert current() == context
    set_current(None)
    assert normalize(64).context == primary(0)


def each_stream_gets_a_plan_that_its_context_can_run() -> None:
    set_current(primary(0))
    context = None
    for multiprocessors, cluster in (0, 16), (120, 8), (0, 16), (40, 2):
        context = new_context(multiprocessors, cluster, reused=context)
        # Clusters of 2 leave so much of the GPU idle that two launches may be quicker.
        assert normalize(CLUSTERED, context)[:2] in {(context, cluster), (context, cluster if cluster > 2 else 1)}
        assert normalize(COOPERATIVE, context).cooperative == (multiprocessors == 0)


def plans_are_portable_on_request_and_among_several_ranks() -> None:
    import torch.distributed as dist
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def is_portable() -> bool:
        needs = normalize(CLUSTERED).largest_cluster, normalize(COOPERATIVE).cooperative
        return {(16, 1): False, (8, 0): True}[needs]

    assert not is_portable()
    for ranks in 1, 2:
        dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
        for choice, wanted in (None, ranks > 1), (False, False), (True, True), (None, ranks > 1):
            mvnorm.set_portable(choice)
            assert is_portable() == wanted
        dist.destroy_process_group()
    assert not is_portable()


def a_first_call_may_evict_kernels_during_a_capture() -> None:
    counts = (ctypes.c_size_t * 3).in_dll(DRIVER, "COUNTS")
    compile_a_kernel_for_each(range(8, 600))
    unloads = counts[1]
    DRIVER.cuStreamBeginCapture_v2()
    compile_a_kernel_for_each([600])
    assert DRIVER.cuStreamEndCapture(None, ctypes.byref(ctypes.c_void_p())) == 0
    assert counts[1] > unloads


def a_formula_is_compiled_once_for_every_batch_and_scalar() -> None:
    counts = (ctypes.c_size_t * 3).in_dll(DRIVER, "COUNTS")
    formula = _native.Formula("q2 = rms(q) * cos * gain; k2 = rms(k) * cos")

    def loads(tokens: int, width: int) -> int:
        packed, cos = np.empty((tokens, 6, width), np.float16), np.empty((tokens, 1, width), np.float32)
        q, k, before = packed[:, :2], packed[:, 2:4], counts[0]
        inputs = {"q": q, "k": k, "cos": cos, "gain": float(tokens)}
        on_gpu().evaluate(formula, "normalize", Options((-1,)), inputs, {}, {"q2": q, "k2": k})
        return counts[0] - before

    # The longer sets need a workspace, and are spread in other ways while they are few.
    for width, batches in (64, (2, 3, 5)), (COOPERATIVE, (66, 80, 100)):
        assert [loads(tokens, width) > 0 for tokens in batches] == [True, False, False]


def a_backward_step_has_a_few_kernels_for_every_batch() -> None:
    counts = (ctypes.c_size_t * 3).in_dll(DRIVER, "COUNTS")
    formula = _native.Formula("sum = x + h; y = rms(sum) * w")

    def loads(rows: int) -> int:
        (total, dy, dx), (w, dw) = np.empty((3, rows, 2, 64), np.float16), np.empty((2, rows, 1, 64), np.float32)
        unread, saved, before = ("f16", total.shape), np.empty((rows, 2, 1, 1), np.float32), counts[0]
        read = {"x": unread, "h": unread, "w": w, "sum": total, "dy": dy, "saved": saved}
        on_gpu().evaluate(formula, "backward", Options((-1,)), read, {"dx": dx, "dw": dw}, {})
        return counts[0] - before

    assert loads(2) > 0
    # More rows leave more subtotals, for which there are a few kernels more.
    assert sum(map(loads, range(3, 50_000, 97))) <= 3


def a_capture_keeps_its_kernels_and_nothing_for_each_size() -> None:
    counts, stream = (ctypes.c_size_t * 3).in_dll(DRIVER, "COUNTS"), primary(0)
    library, memory = on_gpu(stream), np.empty((2, 1 << 20), np.float16)

    def capture(lengths: range) -> int:
        """Gives the process's resident bytes."""
        DRIVER.cuStreamBeginCapture_v2()
        for length in lengths:
            x, y = memory[:, : 8 * length].reshape(2, 1, 8, length)
            library.run("normalize", Options(groups=2), {"x": x, "y": y})
        assert DRIVER.cuStreamEndCapture(None, ctypes.byref(ctypes.c_void_p())) == 0
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    before = capture(range(2300, 2600))
    assert capture(range(2600, 3300)) - before < 1 << 20
    captured = _native.compiled_kernels()
    # The runtime keeps 512 kernels, so these push out the captured ones and then ten of their own.
    compile_a_kernel_for_each(range(2, 524))
    _native.clear_cache()
    assert _native.compiled_kernels() - captured == 522
    assert counts[0] - counts[1] == 512 + captured > 512


def the_first_call_of_a_row_norm_compiles_one_kernel() -> None:
    counts, (x, y) = (ctypes.c_size_t * 3).in_dll(DRIVER, "COUNTS"), np.empty((2, 512, 4096), np.float16)
    on_gpu().run("normalize", Options(), {"x": x, "scale": x[0], "bias": x[1], "y": y})
    # Not even the empty kernel that tells the largest cluster is loaded.
    assert (_native.compiled_kernels(), list(counts)) == (1, [1, 0, 1])


def strides_that_follow_the_rows_share_kernels() -> None:
    formula = _native.Formula("let n = rms(x + h); scales = amax(n, 128); y = n / scales")

    def kernels(rows: int) -> int:
        (x, h, y), scales = np.empty((3, 1, rows, 512), np.float16), np.empty((1, 4, rows), np.float32)
        written = {"scales": scales.transpose(0, 2, 1), "y": y}
        on_gpu().evaluate(formula, "normalize", Options((-1,)), {"x": x, "h": h[0]}, {}, written)
        return _native.compiled_kernels()

    assert kernels(2) > 0
    # Column-major scales are aligned in one of four ways.
    assert max(map(kernels, range(3, 200))) <= 4


def a_replay_follows_the_stream_the_device_and_the_switch() -> None:
    import torch

    # Makes PyTorch's tensors claim to be on GPU 0, by wrapping the sixth word of its table of DLPack functions.
    capsule, kind = torch.Tensor.__dlpack_c_exchange_api__, ctypes.PYFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 2)
    address = ctypes.pythonapi.PyCapsule_GetPointer(ctypes.py_object(capsule), name := b"dlpack_exchange_api")
    table = (ctypes.c_void_p * 6).from_buffer_copy(ctypes.string_at(address, 48))
    describe = kind(table[5])

    @kind
    def describe_as_on_gpu(array: int, tensor: int) -> int:
        status = describe(array, tensor)
        (ctypes.c_int * 2).from_address(tensor + 8)[:] = CUDA, 0
        return status

    table[5] = ctypes.cast(describe_as_on_gpu, ctypes.c_void_p)
    ctypes.pythonapi.PyCapsule_New.restype = ctypes.py_object
    torch.Tensor.__dlpack_c_exchange_api__ = ctypes.pythonapi.PyCapsule_New(table, name, None)
    stream = torch._C._cuda_getCurrentRawStream = mock.Mock(return_value=0)
    gpu = torch._C._cuda_getDevice = mock.Mock(return_value=0)
    guards = torch._C._dynamo.guards
    on_current_gpu = guards._empty_strided_cuda = mock.Mock(wraps=guards._empty_strided_cpu)
    from mvnorm.torch import _steps, layer_norm

    _steps.LIBRARY = first_calls = mock.Mock(wraps=_steps.LIBRARY)
    seen, x = (ctypes.c_size_t * 4).in_dll(DRIVER, "LAUNCHED"), torch.empty(4, COOPERATIVE, dtype=torch.float16)

    def twice() -> tuple[object, ...]:
        first_calls.reset_mock()
        for _ in range(2):
            seen[:] = [0] * 4
            assert layer_norm(x, x.shape[1:]).shape == x.shape
        return Launched(*seen).context, Launched(*seen).cooperative, first_calls.run.call_count

    assert (twice(), twice(), on_current_gpu.call_count) == ((primary(0), 1, 1), (primary(0), 1, 0), 3)
    gpu.return_value = 1
    assert (twice(), on_current_gpu.call_count) == ((primary(0), 1, 0), 3)
    mvnorm.set_portable(True)
    assert twice() == (primary(0), 0, 1)
    stream.return_value = new_context(0, 0)
    assert twice() == (stream(), 0, 1)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
