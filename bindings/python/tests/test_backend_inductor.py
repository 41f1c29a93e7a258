"""The backend with Inductor itself, and beside PyTorch's other machinery.

On the CPU, a graph that is all formulas and library calls needs no C++ compiler.
"""

import inspect
import logging
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from backend_runs import TAKE_ALL, assert_like_eager, compiled, leaf, outcome, rms, watching
from exact import assert_near
from torch import Tensor, nn
from torch._dynamo.utils import counters
from torch._inductor.utils import get_code, run_and_get_code
from torch.utils.checkpoint import checkpoint

from mvnorm.torch import CompileReport, _compile, evaluate


@pytest.fixture(autouse=True, scope="module")
def empty_cache(tmp_path_factory: pytest.TempPathFactory) -> Iterator[None]:
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.mktemp("inductor")))
        yield


def add_rms(x: Tensor, h: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
    return rms(total := x + h) * w, total


def arguments(rows: int = 5, device: str = "cpu") -> list[Tensor]:
    return [torch.randn(shape, device=device, requires_grad=True) for shape in [(rows, 16), (rows, 16), (16,)]]


def assert_right(function: object, tensors: list[Tensor]) -> None:
    for actual, wanted in zip(outcome(function, tensors), outcome(add_rms, tensors), strict=True):
        assert_near(actual, wanted)


def test_generated_code_launches_both_steps_directly_and_is_cached(device: str) -> None:
    hits = counters["aot_autograd"]["autograd_cache_hit"]
    for is_warm in False, True:
        with watching("inductor") as seen:
            _, codes = run_and_get_code(assert_right, compiled(add_rms), arguments(device=device))
        assert len(seen.formulas) == 1
        assert ["mvnorm_launch.Forward(" in codes[0], "mvnorm_launch.Backward(" in codes[1]] == [True, True]
        assert not [line for code in codes for line in code.splitlines() if "torch.ops.mvnorm" in line.split("#")[0]]
        assert counters["aot_autograd"]["autograd_cache_hit"] == hits + is_warm


def test_one_graph_serves_every_batch(device: str) -> None:
    with watching("inductor") as seen:
        function = compiled(add_rms, dynamic=True)
        assert_right(function, arguments(5, device))
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_right(function, arguments(9, device))
    assert len(seen.formulas) == 1


class Heads(nn.Module):
    eps = 1e-6

    def forward(self, x: Tensor) -> Tensor:
        y = rms(x.view(x.shape[0] * x.shape[1], -1, 8), self.eps)
        return F.silu(y.view(y.shape[0] // x.shape[1], x.shape[1], -1)).transpose(0, 1) * 2


def test_sizes_and_epsilon_may_be_symbols() -> None:
    model = Heads()
    with watching("aot_eager") as seen:
        function = compiled(model, dynamic=True)
        for shape, model.eps in ((2, 3, 16), 0.5), ((4, 5, 16), 0.5), ((4, 5, 16), 2.0):
            x = torch.randn(shape)
            assert_near(function(x), model(x))
    assert [text.count("0.5") for text in seen.formulas] == [1, 0]


def test_an_image_stays_channels_last_between_convolutions(device: str) -> None:
    layers = [nn.Conv2d(8, 8, 1), nn.InstanceNorm2d(8), nn.SiLU(), nn.Dropout(0.0), nn.Conv2d(8, 8, 1, bias=False)]
    model = nn.Sequential(*layers).to(device, memory_format=torch.channels_last)
    x = torch.randn(2, 8, 4, 4, device=device).contiguous(memory_format=torch.channels_last)
    with watching("inductor"), torch.no_grad():
        y, (code,) = run_and_get_code(compiled(model), x)
    assert_near(y, model(x), 1e-5 if device == "cpu" else 1e-2)
    assert "mvnorm_launch" in code
    assert "_fused_" not in code


@torch._inductor.config.patch(force_pointwise_cat=True, force_layout_optimization=True)
def test_an_image_that_inductor_computes_is_laid_out_for_the_next_convolution(device: str) -> None:
    def join(x: Tensor, skip: Tensor, weight: Tensor) -> Tensor:
        return F.conv2d(F.group_norm(torch.cat((x, skip), 1), 4), weight, padding=1)

    x, skip, weight = (torch.randn(shape, device=device) for shape in [(2, 8, 4, 4), (2, 8, 4, 4), (16, 16, 3, 3)])
    weight = weight.contiguous(memory_format=torch.channels_last)
    with watching("inductor"):
        code = "".join(get_code(compiled(join), x, skip, weight))
    assert "(2, 16, 4, 4), (256, 1, 64, 16)" in code
    assert "(2, 16, 4, 4), (256, 16, 4, 1)" not in code.split("extern_kernels.convolution(")[0]


def test_only_an_image_that_is_returned_may_change_its_layout() -> None:
    x = leaf(2, 8, 4, 4).detach().contiguous(memory_format=torch.channels_last)
    with watching():
        assert compiled(F.instance_norm)(x).stride() == x.stride()
    assert_like_eager(lambda x: F.instance_norm(x), x, options={**TAKE_ALL, "mvnorm.exact_layouts": True})
    assert_like_eager(lambda x: F.instance_norm(x.contiguous()), x)
    assert_like_eager(lambda x: F.instance_norm(x).view(2, -1), x)


def test_in_training_a_formula_writes_pytorchs_strides_itself(device: str) -> None:
    x = torch.randn(2, 8, 4, 4, device=device).contiguous(memory_format=torch.channels_last).requires_grad_()
    seen, codes = run_and_get_code(assert_like_eager, lambda x: F.silu(F.instance_norm(x)), x, then="inductor")
    assert len(seen.formulas) == 1
    assert [code.count("mvnorm_launch.") for code in codes] == [1, 1]
    assert not any("_fused_" in code for code in codes)


OBSERVERS = {
    "halves": lambda y: y.chunk(2, -1),
    "a broadcast": lambda y: (y[:, None].expand(2, 100, 8, 4, 4),),
    "aliases": lambda y: (y.view(-1), y[:, 0]),
    "strides": lambda y: (y.as_strided((4, 8), (8, 1)),),
}


@pytest.mark.parametrize("observer", OBSERVERS)
def test_views_of_a_result_see_pytorchs_memory(observer: str, device: str) -> None:
    def function(x: Tensor) -> tuple[Tensor, ...]:
        return OBSERVERS[observer](F.instance_norm(x))

    x = torch.randn(2, 8, 4, 4, device=device).contiguous(memory_format=torch.channels_last)
    with watching("inductor") as seen:
        results, (code,) = run_and_get_code(compiled(function), x)
    for ours, theirs in zip(results, function(x), strict=True):
        assert_near(ours, theirs)
        assert (ours.stride(), ours.storage_offset()) == (theirs.stride(), theirs.storage_offset())
        assert ours.untyped_storage().data_ptr() == results[0].untyped_storage().data_ptr()
    assert seen.formulas and "_fused_" not in code


def packed(qkv: Tensor, wq: Tensor, wk: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
    q, k, _ = qkv.split([64, 32, 32], -1)
    return rms(q.view(5, 4, 16)) * wq * gain[:, None], rms(k.view(5, 2, 16)) * wk * gain[:, None]


def test_adjacent_slices_share_one_call(device: str) -> None:
    def attend(*tensors: Tensor) -> Tensor:
        q, k = packed(*tensors)
        return torch.bmm(q, k.mT)

    tensors = [torch.randn(shape, device=device) for shape in [(5, 128), (16,), (16,), (5, 16)]]
    for _ in "cold", "warm":
        seen, (code,) = run_and_get_code(assert_like_eager, attend, *tensors, then="inductor")
        assert (len(seen.formulas), code.count("mvnorm_launch.")) == (2, 1)
        assert "_fused_" not in code
    with watching("inductor"):
        results, (code,) = run_and_get_code(compiled(packed), *tensors)
    assert (code.count("mvnorm_launch."), "_fused_" in code, "torch.ops.mvnorm.first_of.default(" in code) == (
        1,
        False,
        False,
    )
    for ours, theirs in zip(results, packed(*tensors), strict=True):
        assert_near(ours, theirs)


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (lambda x, w: (rms(x[:, :2]) * w, rms(x[:, 2:4]) * w), {"mvnorm.exact_layouts": True}),
        (lambda x, w: ((rms(x[:, :2]) * w).view(-1), rms(x[:, 2:4]) * w), {}),
        (lambda x, w: (rms(x[:, :2]) * w, rms(x[:, 3:5]) * w), {}),
        (lambda x, w: (rms(x[..., :8]) * w[:8], rms(x[..., 8:]) * w[8:]), {}),
        (lambda x, w: (q := rms(x[:, :2]) * w, rms(x[:, 2:4]) * q[0, 0].cumsum(0)), {}),
        (lambda x, w: (rms(x[:, :2]) * x[0, 5].cumsum(0), rms(x[:, 2:4]) * (w.add_(1), w)[1]), {}),
        (lambda x, w: (a := x[:, :2].clone(), b := x[:, 2:4].clone(), x.zero_(), rms(a).sin() + rms(b).sin())[-1], {}),
    ],
    ids=[
        "exact layouts",
        "viewed and returned",
        "a gap",
        "cut along the sets",
        "one needs the other",
        "a weight changes",
        "the whole changes",
    ],
)
def test_other_slices_keep_their_own_calls(function: Callable[..., object], options: dict[str, bool]) -> None:
    seen = assert_like_eager(function, torch.randn(3, 6, 16), torch.randn(16), options=TAKE_ALL | options)
    assert seen.calls.count("evaluate") == 2


class Checkpointed(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.block = nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 16))

    def forward(self, x: Tensor) -> Tensor:
        return rms(checkpoint(self.block, rms(x), use_reentrant=False))


def test_activation_checkpointing() -> None:
    seen = assert_like_eager(Checkpointed(), leaf(5, 16), then="aot_eager_decomp_partition")
    assert [place for place, _ in seen.report.taken][-1] == "block.1"
    assert len(seen.formulas) == 3


class Projections(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.query, self.key = nn.LayerNorm(16), nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16):
            y = self.norm(x)
            return self.query(y) * self.key(y)


def test_autocasts_narrowing_joins_the_formula() -> None:
    seen = assert_like_eager(Projections(), leaf(5, 16), error=8e-3)
    assert seen.formulas == ["y1 = (norm(x1, 1e-5) * p1 + p2) as bf16"]
    assert not torch.is_autocast_enabled("cpu")
    # The products keep their biases, which they add for nothing.
    assert (seen.calls.count("linear"), "add" in seen.calls) == (2, False)


def test_inference_mode() -> None:
    with torch.inference_mode():
        assert assert_like_eager(add_rms, *(tensor.detach() for tensor in arguments()), then="aot_eager").formulas


@pytest.mark.parametrize("transform", [torch.func.vmap, lambda f: torch.func.grad(lambda x: f(x).sin().sum())])
def test_a_transform_keeps_its_own_norms(transform: Callable[..., Callable[..., Tensor]]) -> None:
    def function(x: Tensor, w: Tensor) -> Tensor:
        return transform(lambda x: rms(x) * rms(w))(x) + torch.einsum("ij,j->ij", rms(x), w)

    assert len(assert_like_eager(function, torch.randn(5, 16), torch.randn(16), then="aot_eager").formulas) == 1


def test_formulas_written_by_hand_run_under_inductor(device: str) -> None:
    """The second has names that the runtime keeps for gradients, so it goes through the dispatcher."""

    def function(x: Tensor, h: Tensor, w: Tensor) -> tuple[Tensor, ...]:
        total = evaluate("y = (x + h) * gain + 0 * mean(x)", {"x": x, "h": h, "gain": 1.0})["y"]
        return evaluate("y = rms(x, 1e-6) * dx", {"x": total, "dx": w})["y"], total.detach()

    tensors = arguments(device=device)
    torch.compiler.reset()
    actual, (forward, _) = run_and_get_code(outcome, torch.compile(function, fullgraph=True), tensors)
    for ours, theirs in zip(actual, outcome(function, tensors), strict=True):
        assert_near(ours, theirs)
    assert (forward.count("mvnorm_launch.Forward("), forward.count("= torch.ops.mvnorm.evaluate.default(")) == (1, 1)


@pytest.mark.parametrize("stage", ["split._dropout", "formulas.rehearse", "rewrite.Rewriter._erase"])
def test_a_failure_of_the_pass_warns_and_leaves_the_graph(stage: str, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(f"mvnorm.torch._compile.{stage}", lambda *_: 1 / 0)
    model = nn.Sequential(nn.Conv1d(3, 4, 1), nn.GroupNorm(2, 4), nn.Dropout()).eval()
    x = torch.randn(2, 3, 8)
    with watching("aot_eager") as seen, pytest.warns(UserWarning, match="having failed on it: ZeroDivisionError"):
        torch.testing.assert_close(compiled(model)(x), model(x))
    assert (seen.formulas, seen.calls) == ([], ["conv1d", "group_norm", "dropout"])


@pytest.mark.skipif("name" not in inspect.signature(torch.compile).parameters, reason="this version has no names")
def test_a_compiled_region_may_have_a_name() -> None:
    assert assert_like_eager(rms, torch.randn(2, 8), name="norm").formulas


def test_modes_and_options_reach_inductor() -> None:
    def configuration(**keywords: object) -> dict[str, object]:
        with pytest.MonkeyPatch.context() as patch:
            given = {}
            patch.setattr("torch._inductor.compile_fx.compile_fx", lambda gm, _, **k: given.update(k) or gm)
            torch.compiler.reset()
            compiled(rms, **keywords)(torch.randn(2, 8))
        return given["config_patches"]

    assert configuration(options=None, mode="reduce-overhead") == {"triton.cudagraphs": True}
    assert configuration(options={**TAKE_ALL, "max-autotune": True}) == {"max_autotune": True}
    with pytest.raises(Exception, match=r"options has 'mvnorm\.all': True; mvn's options are mvnorm\.take_all"):
        configuration(options={"mvnorm.all": True})
    with pytest.raises(Exception, match="Unexpected optimization option"):
        configuration(options={"no_such_option": True})


@pytest.mark.gpu
def test_cuda_graphs() -> None:
    with watching("inductor") as seen:
        function = compiled(add_rms, options=None, mode="reduce-overhead")
        for _ in range(4):
            torch.compiler.cudagraph_mark_step_begin()
            assert_right(function, arguments(device="cuda"))
    assert len(seen.formulas) == 1
    assert not counters["inductor"]["cudagraph_skips"]


def test_the_report_and_the_log(caplog: pytest.LogCaptureFixture) -> None:
    model = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.LayerNorm(8))
    with watching() as seen, caplog.at_level(logging.INFO, "mvnorm"):
        compiled(lambda x: model(x) / x.std(-1, keepdim=True))(torch.randn(2, 8))
    assert str(seen.report).splitlines()[0] == "took 2, declined 1"
    place, reason = seen.report.declined[0]
    assert place.startswith(f"{Path(__file__).name}:")
    assert f"declined {place}: {reason}" in caplog.messages


def test_without_a_private_part_it_warns_once_and_is_inductor(monkeypatch: pytest.MonkeyPatch) -> None:
    _compile.inductor()
    monkeypatch.delitem(sys.modules, "mvnorm.torch._compile.private")
    monkeypatch.delattr("torch._inductor.ir.MutationOutput")
    monkeypatch.setattr(_compile, "inductor", _compile.cache(_compile.inductor.__wrapped__))
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", lambda gm, *_, **__: gm)
    torch.compiler.reset()
    with CompileReport() as report, pytest.warns(UserWarning, match="is plain Inductor") as warned:
        for x in torch.randn(2, 8), torch.randn(2, 2, 8):
            assert_near(compiled(rms)(x), rms(x))
    assert len([warning for warning in warned if "mvnorm" in str(warning.message)]) == 1
    assert not report.taken


@pytest.mark.skipif(not _compile.entry_points(group="torch_dynamo_backends", name="mvnorm"), reason="not installed")
def test_an_installed_backend_needs_no_import() -> None:
    program = "import torch._dynamo as dynamo; print(dynamo.lookup_backend('mvnorm').__module__)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == _compile.__name__
