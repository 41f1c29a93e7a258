"""LayerNorm, RMSNorm, GroupNorm, InstanceNorm and MVN over any axes, on NVIDIA GPUs and the CPU.

`normalize` takes arrays of NumPy, CuPy, JAX and PyTorch, and so does `evaluate`, which computes a formula.
`mvnorm.torch` stands in for PyTorch's own norms.
"""

from mvnorm._arrays import evaluate, normalize
from mvnorm._native import Error
from mvnorm._portable import set_portable

__all__ = ["Error", "evaluate", "normalize", "set_portable"]
