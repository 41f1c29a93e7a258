"""Contexts, captures and threads: on the stand-in for the driver, and on a GPU."""

import ctypes
import os
import subprocess
import sys
from collections.abc import Callable

import exact
import pytest
import torch
from exact import assert_near

import mvnorm
from mvnorm.torch import group_norm, layer_norm

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="the limits are Linux's")


@pytest.mark.parametrize(
    "check",
    [
        "default_streams_are_those_of_the_current_context",
        "each_stream_gets_a_plan_that_its_context_can_run",
        "plans_are_portable_on_request_and_among_several_ranks",
        "a_first_call_may_evict_kernels_during_a_capture",
        "a_formula_is_compiled_once_for_every_batch_and_scalar",
        "a_backward_step_has_a_few_kernels_for_every_batch",
        "a_capture_keeps_its_kernels_and_nothing_for_each_size",
        "the_first_call_of_a_row_norm_compiles_one_kernel",
        "strides_that_follow_the_rows_share_kernels",
        "a_replay_follows_the_stream_the_device_and_the_switch",
    ],
)
def test_on_the_stand_in(stand_in: Callable[..., str], check: str) -> None:
    stand_in("on_stand_in.py", check)


def test_the_switch_takes_only_its_three_values() -> None:
    with pytest.raises(TypeError, match="expected True, False or None, not 'off'"):
        mvnorm.set_portable("off")


@on_linux
@pytest.mark.parametrize("setting", [{"RAYON_NUM_THREADS": "512"}, {"RUST_MIN_STACK": str(10**18)}])
def test_fewer_threads_do_the_work_where_not_all_can_start(setting: dict[str, str]) -> None:
    program = """
import os, resource, numpy, mvnorm
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (500 << 20),) * 2)
def check():
    assert (mvnorm.normalize(numpy.tile(numpy.float32([1, 3]), (400, 2000)), eps=0)[:, 1::2] == 1).all()
check()
if os.fork() == 0:
    check()
else:
    assert os.wait()[1] == 0
"""
    subprocess.run([sys.executable, "-c", program], env=os.environ | setting, check=True, timeout=120)


def green_context(multiprocessors: int) -> "torch.cuda.green_contexts.GreenContext":
    torch.zeros(1, device="cuda")
    return torch.cuda.green_contexts.GreenContext.create(num_sms=multiprocessors, device_id=0)


@pytest.mark.gpu
def test_work_follows_a_current_green_context() -> None:
    a, b = torch.randn(2, 4096, 4096, device="cuda", dtype=torch.bfloat16)
    green = green_context(16)
    green.set_context()
    try:
        for trial in range(5):
            product = (b + trial) @ a
            y = layer_norm(product, (4096,))
            torch.cuda.synchronize()
            assert_near(y, exact.normalize(product))
    finally:
        green.pop_context()


@pytest.mark.gpu
def test_a_call_on_cupy_arrays_leaves_a_green_context_current() -> None:
    import cupy

    x, green, contexts = cupy.ones((4, 64), "f"), green_context(16), [ctypes.c_void_p(), ctypes.c_void_p()]
    green.set_context()
    try:
        ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(contexts[0]))
        y = mvnorm.normalize(x)
        ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(contexts[1]))
    finally:
        green.pop_context()
    assert contexts[0].value == contexts[1].value
    assert not y.get().any()


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(2, 320, 64, 64), (1, 128, 512, 512)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_green_stream_gets_a_plan_that_it_can_run(shape: tuple[int, ...], layout: torch.memory_format) -> None:
    x = torch.randn(shape, device="cuda", dtype=torch.float16).contiguous(memory_format=layout)
    results = [group_norm(x, 32)]
    for multiprocessors in 16, (torch.cuda.get_device_properties(0).multi_processor_count - 12) // 8 * 8:
        green = green_context(multiprocessors)
        torch.cuda.synchronize()
        with torch.cuda.stream(green.Stream()):
            y = group_norm(x, 32)
            torch.cuda.current_stream().synchronize()
        results.append(y.cpu())
    for y in results:
        assert_near(y.cuda(), exact.normalize(x, groups=32))


@pytest.mark.gpu
def test_a_first_call_may_evict_kernels_during_a_capture() -> None:
    for width in range(8, 2408, 8):
        layer_norm(torch.zeros(2, width, device="cuda"), (width,))
    x, graph = torch.randn(2, 5000, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer_norm(x, (5000,))
    x.normal_()
    graph.replay()
    assert_near(y, exact.normalize(x))
