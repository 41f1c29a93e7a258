"""Random programs of norms, views, writes and other calls compute the same after the backend's pass.

`BACKEND_CASES=n` runs more of them.
"""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from backend_runs import assert_like_eager, leaf, rms

# `a` and `b` are earlier values, `w` and `p` are broadcast, and every value has the shape [4, 4, 16].
NORMS = [
    "rms({a})",
    "F.layer_norm({a}, (16,), w, w)",
    "F.layer_norm({a}.transpose(1, 2), (4,), eps=0.1).transpose(1, 2)",
    "F.group_norm({a}, 2, p.view(4), None)",
    "F.instance_norm({a}, bias=p.view(4), weight=w[:4])",
    "F.batch_norm({a}.contiguous(), None, None, training=True)",
    "F.normalize({a}, dim=0, eps=0.1)",
    "rms({a}.reshape(4, 8, 8)).reshape(4, 4, 16)",
    "({a} - {a}.mean((0, 2), True)) / ({a}.var((0, 2), False, True) + 0.1).sqrt()",
    "{b} * torch.rsqrt({a}.square().mean(-1, True) + 0.1)",
]
NEIGHBOURS = [
    *("{a} + {b}", "{a} * {b}", "{a} - 2 * {b}", "{a} * w", "{a} + p", "{a} * (1 + p * w)", "{a} / (2 + {b}.tanh())"),
    *("F.silu({a})", "F.gelu({a})", "-{a}", "torch.where(p > 0.5, {a}, {b})", "{a} + {b}.mean(-1, True)"),
    *("{a}.clone()", "{a}.contiguous()", "{a}.transpose(0, 1)", "{a}.reshape(16, 4, 4).transpose(0, 2)"),
    *("{a}.transpose(0, 1).reshape(4, 16, 4).reshape(4, 4, 16)", "{a}.type_as({b})", "{a}[:, :1].expand_as({b}) + {b}"),
    *("{a}.reshape(16, 16).mul(2).view(4, 4, 16).transpose(0, 1)", "{a}.reshape(4, 4, 4, 4).mT.flatten(2)"),
    *("torch.cat((-{a}[..., 8:], {a}[..., :8]), -1)", "{a}.detach()", "{a}.cumsum(1)", "{a} @ w.diag()"),
]
# Autograd allows these only on a value that nothing has saved.
WRITES = ["({a} + 1).add_({b})", "({a} * 2).relu_()"]
ANY_WRITES = ["{a}.add_({b}.clone())", "{a}.mul_(w)", "{a}.tanh_()", "{a}[1].add_(1) * {b}"]


def program(seed: int, has_gradients: bool) -> str:
    draw, values, lines = random.Random(seed), ["x", "y"], ["def function(x, y, w, p):"]
    for index in range(draw.randint(6, 14)):
        a, b = (values[-1 - min(int(draw.expovariate(rate)), len(values) - 1)] for rate in (1.0, 0.4))
        kinds = draw.choices([NORMS, NEIGHBOURS, WRITES if has_gradients else ANY_WRITES], [2, 6, 1])[0]
        lines.append(f"    v{index} = {draw.choice(NORMS if index == 2 else kinds).format(a=a, b=b)}")
        values.append(f"v{index}")
    results = {values[-1], values[4], *draw.sample(values[2:], 2)}
    return "\n".join([*lines, f"    return {', '.join(sorted(results))}"])


@pytest.mark.parametrize("seed", range(int(os.environ.get("BACKEND_CASES", 24))))
def test_a_random_program(seed: int) -> None:
    has_gradients, names = seed % 2 == 0, {"torch": torch, "F": F, "rms": rms}
    exec(source := program(seed, has_gradients), names)
    print(source)
    arguments = [leaf(4, 4, 16), leaf(4, 16, 4).mT, leaf(16), leaf(4, 1)]
    arguments = [tensor.detach().requires_grad_(has_gradients) for tensor in arguments]
    options = {"mvnorm.take_all": True, "mvnorm.exact_layouts": True}
    then = "aot_eager" if seed % 5 == 0 else "eager"
    seen = assert_like_eager(names["function"], *arguments, then=then, error=1e-3, options=options)
    assert seen.formulas or seen.reasons
