"""PyTorch computes the four norms on GPUs that mvn has no kernels for."""

from collections import deque

import pytest
import torch
from exact import leaf
from released_model import SHAPE, Norms
from torch._subclasses import FakeTensorMode

import mvnorm.torch
from mvnorm import _native
from mvnorm.torch import _gpus


@pytest.fixture(
    params=[(None, (7, 5), True), (None, (7, 0), False), ("6.4", (9, 4), False)], ids=["sm_75", "sm_70", "ROCm"]
)
def has_kernels(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> bool:
    """Has PyTorch describe another GPU while mvn asks."""
    hip, capability, expected = request.param
    monkeypatch.setattr(_gpus, "_answers", {})
    # A replay does not ask again.
    _native.clear_cache()
    with monkeypatch.context() as other:
        other.setattr(torch.version, "hip", hip)
        other.setattr(torch.cuda, "device_count", lambda: 1)
        other.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        assert _gpus.has_kernels(0) == expected
    return expected


def test_a_compiler_sees_who_computes(has_kernels: bool) -> None:
    with FakeTensorMode():
        x = torch.empty(SHAPE, device="cuda")
    norm = mvnorm.torch.LayerNorm(4, elementwise_affine=False)
    assert ("mvnorm.normalize" in str(torch.export.export(norm, (x,), strict=True).graph)) == has_kernels


@pytest.mark.gpu
def test_eager_calls(has_kernels: bool, monkeypatch: pytest.MonkeyPatch) -> None:
    norms, x = Norms().cuda(), leaf(*SHAPE, device="cuda")
    wanted = norms(x)
    mvnorm.torch.patch(norms)
    for traced in list(norms)[4:6]:
        # A plan remembers whether its GPU has kernels.
        monkeypatch.setattr(type(traced), "_shared_plans", deque())
    torch.testing.assert_close(norms(x), wanted, rtol=1e-5, atol=2e-5)
    for norm in list(norms)[:8]:
        assert (norm(x).grad_fn.name() == "MvnormBackward") == has_kernels
