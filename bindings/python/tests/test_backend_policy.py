"""When the backend leaves a norm to Inductor, at real sizes on fake tensors."""

import pytest
import torch
import torch.nn.functional as F
from backend_runs import as_if_on_a_gpu, compiled, rms, watching
from torch._subclasses import FakeTensorMode

TIE = "is on rows of a power of two with pointwise neighbours, where Inductor is as fast"
LOSES = "would not repay what Inductor saves by fusing it with"
ROWS, IMAGES = (8192, 1024), (8, 64, 64, 64)

# A function, its argument's shape, whether that needs a gradient, and the reason if it is declined.
CASES = {
    "rows": (rms, ROWS, False, TIE),
    "rows in training": (rms, ROWS, True, None),
    "few rows": (rms, (16, 1024), False, None),
    "long rows": (rms, (64, 1 << 17), False, None),
    "rows of another length": (rms, (8192, 768), False, None),
    "those after a concatenation": (lambda x: rms(torch.cat((x, x))), (8192, 768), False, f"{LOSES} cat"),
    "odd rows": (rms, (8192, 1001), False, None),
    "odd rows in training": (rms, (8192, 1001), True, None),
    "rows that a permutation shows": (lambda x: rms(x.flatten(2).mT.mT), IMAGES, False, TIE),
    "channels": (lambda x: F.normalize(x, dim=1), IMAGES, False, None),
    "channels, then padding": (lambda x: F.pad(F.normalize(x, dim=1), (1, 1)), IMAGES, False, f"{LOSES} pad"),
    "channels, then idle dropout and padding": (
        lambda x: F.pad(F.dropout(F.normalize(x, dim=1), training=False), (1, 1)),
        *(IMAGES, False, f"{LOSES} pad"),
    ),
    "of which one row is used": (lambda x: rms(x)[0] @ x.T, ROWS, True, f"{LOSES} a slice"),
    "channels, then a transposition": (lambda x: F.layer_norm(x.mT, (64,)), IMAGES, False, f"{LOSES} a transposition"),
    "after a concatenation": (lambda x: rms(torch.cat((x, x))), ROWS, True, f"{LOSES} cat"),
    "after one that is stored anyway": (lambda x: (rms(y := torch.cat((x, x))), y @ x.T), ROWS, True, None),
    "groups, then padding": (lambda x: F.pad(F.group_norm(x, 8), (1, 1)), IMAGES, False, None),
}


@pytest.mark.parametrize("name", CASES)
def test_a_norm_is_taken_where_its_lead_repays_it(name: str) -> None:
    function, shape, has_gradient, reason = CASES[name]
    with as_if_on_a_gpu() as seen:
        compiled(function, options={})(torch.empty(shape, dtype=torch.bfloat16, requires_grad=has_gradient))
    assert [each[: len(reason or "")] for each in seen.reasons] == ([reason] if reason else [])
    assert len(seen.formulas) == (reason is None)


@pytest.mark.parametrize(
    ("rows", "options", "is_taken"), [(8, {}, False), (8, {"triton.cudagraphs": True}, True), (512, {}, True)]
)
def test_a_tiny_norm_before_a_product_is_taken_only_for_cuda_graphs(rows: int, options: dict, is_taken: bool) -> None:
    with as_if_on_a_gpu() as seen:
        x, weight = (torch.empty(count, 1024, dtype=torch.bfloat16) for count in (rows, 64))
        compiled(lambda x, weight: F.linear(rms(x), weight), options=options)(x, weight)
    assert len(seen.formulas) == is_taken
    assert ["the host's time" in reason for reason in seen.reasons] == ([] if is_taken else [True])


def test_a_gpus_group_norm_is_not_made_contiguous_without_need() -> None:
    with watching() as seen, FakeTensorMode():
        x = torch.empty(IMAGES, device="cuda", memory_format=torch.channels_last)
        y = compiled(lambda x: F.silu(F.group_norm(x, 8)), options={})(x)
    assert (seen.calls, y.stride()) == (["evaluate"], x.stride())
