"""Stand-ins for PyTorch's norms, their fused forms, and formulas."""

from mvnorm.torch import _requirement  # noqa: F401

# isort: split
from mvnorm.torch import _compile, distributed
from mvnorm.torch._batch_norm import batch_norm
from mvnorm.torch._compile import CompileReport
from mvnorm.torch._evaluate import evaluate
from mvnorm.torch._functional import group_norm, instance_norm, layer_norm, rms_norm
from mvnorm.torch._fused import merge_moments, moments, normalize
from mvnorm.torch._modules import (
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    GroupNorm,
    InstanceNorm1d,
    InstanceNorm2d,
    InstanceNorm3d,
    LayerNorm,
    RMSNorm,
)
from mvnorm.torch._patch import PatchReport, patch, unpatch

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "CompileReport",
    "GroupNorm",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "LayerNorm",
    "PatchReport",
    "RMSNorm",
    "batch_norm",
    "distributed",
    "evaluate",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "merge_moments",
    "moments",
    "normalize",
    "patch",
    "rms_norm",
    "unpatch",
]

_compile.register()
