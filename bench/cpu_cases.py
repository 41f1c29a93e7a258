"""The cases of `cpu.py`, as a user of each library would write them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Literal

import onnxruntime
import torch
from onnx import helper, numpy_helper, parser
from torch import Tensor
from torch.nn import functional

import mvnorm.torch

Call = Callable[[], object]
# Of a case's inputs.
Function = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor | tuple[Tensor, ...]]

LIBRARIES = ("mvn", "PyTorch", "ONNX Runtime", "torch.compile")
EPS = 1e-5
GROUPS = 32
DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
# Relative, in the L2 norm. They catch a wrong call, and let every library round as it does.
TOLERANCES = {"f32": 1e-4, "f16": 4e-3, "bf16": 3e-2}


@dataclass(frozen=True)
class Case:
    norm: Literal["LayerNorm", "RMSNorm", "Add + RMSNorm", "GroupNorm", "GroupNorm + SiLU", "InstanceNorm"]
    dtype: str
    shape: tuple[int, ...]
    channels_last: bool = False
    backward: bool = False

    def __str__(self) -> str:
        name = f"{self.norm}{' backward' * self.backward}"
        return f"{name}, {self.dtype} {list(self.shape)}{', channels last' * self.channels_last}"

    def inputs(self) -> dict[str, Tensor]:
        """The same in every process. `other` is the residual, or the gradient of y."""
        torch.manual_seed(0)
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        x, other = (torch.randn(self.shape).to(DTYPES[self.dtype], memory_format=layout) for _ in range(2))
        weight, bias = (torch.randn(self.shape[1]).to(x.dtype) for _ in range(2))
        return {"x": x, "weight": weight, "bias": bias, "other": other}


CASES = (
    Case("LayerNorm", "f32", (8, 768)),
    Case("LayerNorm", "f32", (512, 768)),
    Case("LayerNorm", "f32", (12544, 96)),
    Case("LayerNorm", "f16", (512, 768)),
    Case("LayerNorm", "bf16", (2048, 1024)),
    Case("RMSNorm", "f32", (1, 4096)),
    Case("RMSNorm", "f32", (2048, 4096)),
    Case("RMSNorm", "bf16", (8192, 128)),
    Case("Add + RMSNorm", "f32", (512, 2048)),
    Case("GroupNorm", "f32", (2, 320, 64, 64)),
    Case("GroupNorm", "f32", (2, 320, 64, 64), channels_last=True),
    Case("GroupNorm + SiLU", "f32", (2, 1280, 16, 16)),
    Case("GroupNorm + SiLU", "bf16", (2, 640, 32, 32), channels_last=True),
    Case("InstanceNorm", "f32", (1, 64, 128, 128)),
    Case("InstanceNorm", "f32", (1, 64, 128, 128), channels_last=True),
    Case("LayerNorm", "f32", (2048, 768), backward=True),
)


def in_torch(case: Case, norms: ModuleType) -> Function:
    """With the norms of `torch.nn.functional`, or with mvn's and its fused forms."""
    row = case.shape[-1:]
    functions: dict[str, Function] = {
        "LayerNorm": lambda x, weight, bias, _: norms.layer_norm(x, row, weight, bias, EPS),
        "RMSNorm": lambda x, weight, _, __: norms.rms_norm(x, row, weight, EPS),
        "Add + RMSNorm": lambda x, weight, _, other: (norms.rms_norm(total := x + other, row, weight, EPS), total),
        "GroupNorm": lambda x, weight, bias, _: norms.group_norm(x, GROUPS, weight, bias, EPS),
        "GroupNorm + SiLU": lambda x, weight, bias, _: functional.silu(
            norms.group_norm(x, GROUPS, weight, bias, EPS), inplace=True
        ),
        "InstanceNorm": lambda x, weight, bias, _: norms.instance_norm(x, weight=weight, bias=bias, eps=EPS),
    }
    fused: dict[str, Function] = {
        "Add + RMSNorm": lambda x, weight, _, other: norms.normalize(
            x, residual=other, scale=weight, mean=False, eps=EPS
        ),
        "GroupNorm + SiLU": lambda x, weight, bias, _: norms.normalize(
            x, groups=GROUPS, scale=weight, bias=bias, activation="silu", eps=EPS
        ),
    }
    return (functions | fused if norms is mvnorm.torch else functions)[case.norm]


def torch_call(case: Case, function: Function, inputs: dict[str, Tensor]) -> Call:
    if not case.backward:
        return partial(function, *inputs.values())
    x, weight, bias = leaves = [inputs[name].detach().requires_grad_() for name in ("x", "weight", "bias")]
    dy = inputs["other"]
    return partial(torch.autograd.grad, function(x, weight, bias, dy), leaves, dy, retain_graph=True)


def in_onnx(case: Case) -> list[str]:
    """Each way to write the case as the nodes of a graph. ε is 1e-5 by default."""
    x, y = ("planar_x", "planar_y") if case.channels_last else ("x", "y")
    z = "z" if case.norm == "GroupNorm + SiLU" else y
    group_norms = [
        f"{z} = GroupNormalization<num_groups={GROUPS}>({x}, weight, bias)",
        # As PyTorch exports it.
        f"""grouped = Reshape({x}, grouped_shape) normal = InstanceNormalization(grouped, ones, zeros)
            whole = Reshape(normal, shape) scaled = Mul(whole, weights) {z} = Add(scaled, biases)""",
    ]
    ways = {
        "LayerNorm": ["y = LayerNormalization(x, weight, bias)"],
        "RMSNorm": ["y = RMSNormalization(x, weight)"],
        "Add + RMSNorm": [
            "total = Add(x, other) y = RMSNormalization(total, weight)",
            'y, "", "", total = com.microsoft.SkipSimplifiedLayerNormalization<epsilon=1e-5>(x, other, weight)',
        ],
        "GroupNorm": group_norms,
        "GroupNorm + SiLU": [f"{norm} gate = Sigmoid(z) {y} = Mul(z, gate)" for norm in group_norms],
        "InstanceNorm": [f"{y} = InstanceNormalization({x}, weight, bias)"],
    }[case.norm]
    # Its CPU has these norms for planar images only.
    transposed = "planar_x = Transpose<perm=[0,3,1,2]>(x) {} y = Transpose<perm=[0,2,3,1]>(planar_y)"
    return [transposed.format(way) for way in ways] if case.channels_last else ways


def onnx_call(case: Case, nodes: str, inputs: dict[str, Tensor], threads: int) -> Call:
    """The weights are constants, and the inputs and outputs are bound once, which spares a call all that it can."""
    x, weight, bias, other = inputs.values()
    has_residual = case.norm == "Add + RMSNorm"
    sources = {"x": x, "other": other} if has_residual else {"x": x}
    results = {name: torch.empty_like(x) for name in ("y", "total")[: len(sources)]}
    arrays = {
        name: (tensor.permute(0, 2, 3, 1) if case.channels_last else tensor).numpy()
        for name, tensor in (sources | results).items()
    }
    constants = {
        "weight": weight, "weights": weight.view(-1, 1, 1), "ones": x.new_ones(GROUPS),
        "bias": bias, "biases": bias.view(-1, 1, 1), "zeros": x.new_zeros(GROUPS),
        "shape": torch.tensor(case.shape), "grouped_shape": torch.tensor([0, GROUPS, -1]),
    }  # fmt: skip

    model = parser.parse_model(f'<ir_version: 10, opset_import: ["": 23, "com.microsoft": 1]> g () => () {{{nodes}}}')
    model.graph.initializer.extend(numpy_helper.from_array(value.numpy(), name) for name, value in constants.items())
    for name, array in arrays.items():
        declared = helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        (model.graph.input if name in sources else model.graph.output).append(declared)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    binding = session.io_binding()
    for name, array in arrays.items():
        bind = binding.bind_ortvalue_input if name in sources else binding.bind_ortvalue_output
        bind(name, onnxruntime.OrtValue.ortvalue_from_numpy(array))
    outputs = tuple(results.values())

    def call() -> tuple[Tensor, ...]:
        session.run_with_iobinding(binding)
        return outputs

    return call


def checked_calls(library: str, case: Case, threads: int) -> list[Call]:
    """The library's ways to run the case, each checked against PyTorch in f64."""
    torch.set_num_threads(threads if library in ("PyTorch", "torch.compile") else 1)
    inputs, eager = case.inputs(), in_torch(case, functional)
    if library == "ONNX Runtime":
        # It has no backward step, and its CPU has no norms in bf16.
        ways = [] if case.backward or case.dtype == "bf16" else in_onnx(case)
        calls = [onnx_call(case, nodes, inputs, threads) for nodes in ways]
    elif library == "torch.compile":
        torch.compiler.reset()
        torch._functorch.config.donated_buffer = False  # The backward step is run again and again.
        calls = [torch_call(case, torch.compile(eager, dynamic=False), inputs)]
    else:
        calls = [torch_call(case, in_torch(case, mvnorm.torch) if library == "mvn" else eager, inputs)]

    exact = _tensors(torch_call(case, eager, {name: tensor.double() for name, tensor in inputs.items()})())
    for call in calls:
        for result, expected in zip(_tensors(call()), exact, strict=True):
            error = float((result - expected).norm() / expected.norm())
            if not error <= TOLERANCES[case.dtype]:
                raise RuntimeError(f"{library} is off by {error:.1e} in {case}")
    return calls


def _tensors(results: object) -> tuple[Tensor, ...]:
    return results if isinstance(results, tuple) else (results,)
