"""Runs functions through the backend, mostly with the rewritten graph run as it is, in place of Inductor."""

import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves

from mvnorm.torch import CompileReport, _compile

TAKE_ALL = {"mvnorm.take_all": True}


@dataclass
class Seen:
    report: CompileReport
    graphs: list[fx.GraphModule]

    @property
    def formulas(self) -> list[str]:
        return [text for _, text in self.report.taken]

    @property
    def reasons(self) -> list[str]:
        return [reason for _, reason in self.report.declined]

    @property
    def calls(self) -> list[str]:
        """Those that are left in the graphs, but for views and the like."""
        nodes = [node for graph in self.graphs for node in graph.graph.nodes if node.op.startswith("call")]
        names = [getattr(node.target, "__name__", node.target).removesuffix(".default") for node in nodes]
        views = {"getitem", "reshape", "view", "chunk", "flatten", "unflatten", "squeeze", "permute", "transpose"}
        return [name for name in names if name not in (*views, "slice.Tensor", "first_of")]


@contextmanager
def watching(then: str = "eager") -> Iterator[Seen]:
    """`then` is the backend that gets the graph after the pass."""
    torch.compiler.reset()
    compiler = _compile.inductor().Compiler
    inductor, graphs = compiler.__call__, []

    def call(self: Any, module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        graphs.append(module)
        if then == "inductor":
            return inductor(self, module, inputs)
        return torch._dynamo.lookup_backend(then)(module, inputs)

    with mock.patch.object(compiler, "__call__", call), CompileReport() as report, warnings.catch_warnings():
        warnings.filterwarnings("error", "mvnorm's backend")
        yield Seen(report, graphs)


@contextmanager
def as_if_on_a_gpu() -> Iterator[Seen]:
    """With fake tensors. PyTorch's build for the CPU can neither index nor differentiate those on a GPU."""
    with watching() as seen, FakeTensorMode(), mock.patch("mvnorm.torch._compile.policy.is_on_a_gpu", lambda _: True):
        yield seen


def compiled(function: Callable[..., Any], **keywords: Any) -> Callable[..., Any]:
    return torch.compile(function, backend="mvnorm", **{"fullgraph": True, "options": dict(TAKE_ALL), **keywords})


def outcome(function: Callable[..., Any], arguments: Sequence[Tensor], state: Sequence[Tensor] = ()) -> list[Tensor]:
    """The results, the arguments and the state afterwards, and the gradients for those that want one."""
    torch.manual_seed(1)
    results = tree_leaves(function(*arguments))
    leaves = [tensor for tensor in (*arguments, *state) if tensor.requires_grad]
    seeded = [result for result in results if result.requires_grad]
    seeds = [torch.randn(result.shape).to(result) for result in seeded]
    gradients = torch.autograd.grad(seeded, leaves, seeds, materialize_grads=True) if seeded else ()
    return [*results, *arguments, *state, *gradients]


def assert_like_eager(
    function: Callable[..., Any], *arguments: Tensor, then: str = "eager", error: float = 2e-5, **keywords: Any
) -> Seen:
    """In values, types, strides and gradients. A module and the arguments are copied for each side."""

    def run(wrap: Callable[..., Any]) -> list[Tensor]:
        own, copies = copy.deepcopy((function, arguments))
        state = [*own.parameters(), *own.buffers()] if isinstance(own, torch.nn.Module) else []
        return outcome(wrap(own), copies, state)

    with watching(then) as seen:
        actual = run(lambda own: compiled(own, **keywords))
    wanted, results = run(lambda own: own), len(tree_leaves(copy.deepcopy(function)(*copy.deepcopy(arguments))))
    for index, (ours, theirs) in enumerate(zip(actual, wanted, strict=True)):
        assert (ours.dtype, ours.requires_grad) == (theirs.dtype, theirs.requires_grad)
        assert index >= results or _walked_strides(ours) == _walked_strides(theirs)
        # A norm cancels the gradients of a shift or a scale before it, whose terms are of the order of 1.
        assert (ours.double() - theirs).norm() <= error * max(theirs.double().norm(), 1)
    return seen


def _walked_strides(tensor: Tensor) -> list[int]:
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def leaf(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return (torch.randn(shape) + 0.5).to(dtype).requires_grad_()


def rms(x: Tensor, eps: float = 1e-6) -> Tensor:
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)
