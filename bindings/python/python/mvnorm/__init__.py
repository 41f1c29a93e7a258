"""LayerNorm, RMSNorm, GroupNorm, InstanceNorm and MVN over any axes, on NVIDIA GPUs and the CPU.

`normalize` takes arrays of NumPy, CuPy, JAX and PyTorch. `mvnorm.torch` stands in for PyTorch's own norms.
"""

from mvnorm._arrays import normalize
from mvnorm._native import Error
from mvnorm._portable import set_portable

__all__ = ["Error", "normalize", "set_portable"]
