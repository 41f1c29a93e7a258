"""The norm modules of `torch.nn`, computed by mvn. Arguments, attributes and state dicts are inherited.

Pickled models name this module and its classes.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from mvnorm._options import Layout
from mvnorm.torch import _fallbacks
from mvnorm.torch._batch_norm import APPLIES_STATISTICS, try_batch_norm
from mvnorm.torch._functional import try_group_norm, try_instance_norm, try_layer_norm, try_rms_norm
from mvnorm.torch._modes import is_transformed, is_watched
from mvnorm.torch._plain import is_plain, steps_aside
from mvnorm.torch._replay import replayed
from mvnorm.torch._requirement import VERSION

_GPU_GROUP_NORM_KEEPS_LAYOUT = VERSION >= (2, 15)


def _fell_back(module: nn.Module, x: Tensor, y: Tensor, reason: str | None = None) -> Tensor:
    """Notes that PyTorch computed y, unless a tracer was the cause."""
    if not (is_watched() or is_transformed()) and isinstance(x, Tensor):
        _fallbacks.note(module, reason or _fallbacks.uncovered(x))
    return y


class KeepsChannelsLast:
    """A norm that keeps channels_last where PyTorch's does not, unless `patch` set this on the instance."""

    _has_exact_layout = False


class LayerNorm(nn.LayerNorm):
    """Stands in for `torch.nn.LayerNorm`."""

    def forward(self, input: Tensor) -> Tensor:
        if steps_aside(input):
            return super().forward(input)
        y = replayed(try_layer_norm, input, self.normalized_shape, self.weight, self.bias, self.eps, "contiguous")
        return _fell_back(self, input, super().forward(input)) if y is None else y


class RMSNorm(nn.RMSNorm):
    """Stands in for `torch.nn.RMSNorm`."""

    def forward(self, x: Tensor) -> Tensor:
        if steps_aside(x):
            return super().forward(x)
        y = replayed(try_rms_norm, x, self.normalized_shape, self.weight, self.eps, "suggested")
        return _fell_back(self, x, super().forward(x)) if y is None else y


class GroupNorm(KeepsChannelsLast, nn.GroupNorm):
    """Stands in for `torch.nn.GroupNorm`."""

    def forward(self, input: Tensor) -> Tensor:
        layout: Layout = "kept"
        if self._has_exact_layout and is_plain(input):
            layout = "suggested" if input.is_cpu or _GPU_GROUP_NORM_KEEPS_LAYOUT else "contiguous"
        y = replayed(try_group_norm, input, self.num_groups, self.weight, self.bias, self.eps, layout)
        return _fell_back(self, input, super().forward(input)) if y is None else y


class _InstanceNorm(KeepsChannelsLast, nn.modules.instancenorm._InstanceNorm):
    def forward(self, input: Tensor) -> Tensor:
        if not isinstance(input, torch.fx.Proxy):
            return super().forward(input)
        # PyTorch's `forward` branches on the rank, which a symbolic trace does not know.
        rank = self._get_no_batch_dim()
        torch._assert((input.dim() == rank) | (input.dim() == rank + 1), f"expected {rank}D or {rank + 1}D input")
        return self._apply_instance_norm(input.unsqueeze(0).flatten(0, -rank - 1)).view_as(input)

    def _apply_instance_norm(self, input: Tensor) -> Tensor:
        """PyTorch's `forward` checks the input and gives it a batch axis, then calls this."""
        y = None
        if not self.track_running_stats and self.running_mean is None:
            layout: Layout = "contiguous" if self._has_exact_layout else "kept"
            y = replayed(try_instance_norm, input, self.weight, self.bias, self.eps, layout)
        return _fell_back(self, input, super()._apply_instance_norm(input)) if y is None else y


class InstanceNorm1d(_InstanceNorm, nn.InstanceNorm1d):
    """Stands in for `torch.nn.InstanceNorm1d`. With running statistics, PyTorch computes it."""


class InstanceNorm2d(_InstanceNorm, nn.InstanceNorm2d):
    """Stands in for `torch.nn.InstanceNorm2d`. With running statistics, PyTorch computes it."""


class InstanceNorm3d(_InstanceNorm, nn.InstanceNorm3d):
    """Stands in for `torch.nn.InstanceNorm3d`. With running statistics, PyTorch computes it."""


class _BatchNorm(nn.modules.batchnorm._BatchNorm):
    def forward(self, input: Tensor) -> Tensor:
        if isinstance(input, torch.fx.Proxy):
            # A symbolic trace keeps PyTorch's module whole too, or it would lose the count of batches.
            return input.tracer.create_proxy("call_module", input.tracer.path_of_module(self), (input,), {})
        if steps_aside(input):
            return super().forward(input)
        if not (self.training or (self.running_mean is None and self.running_var is None)):
            return _fell_back(self, input, super().forward(input), APPLIES_STATISTICS)
        self._check_input_dim(input)
        tracks, momentum = self.training and self.track_running_stats, self.momentum or 0.0
        if tracks and self.num_batches_tracked is not None:
            self.num_batches_tracked.add_(1)
            if self.momentum is None:
                momentum = 1 / float(self.num_batches_tracked)
        mean, var = (self.running_mean, self.running_var) if tracks else (None, None)
        if (y := try_batch_norm(input, mean, var, self.weight, self.bias, momentum, self.eps)) is not None:
            return y
        y = functional.batch_norm(input, mean, var, self.weight, self.bias, True, momentum, self.eps)
        return _fell_back(self, input, y)


class BatchNorm1d(_BatchNorm, nn.BatchNorm1d):
    """Stands in for `torch.nn.BatchNorm1d`. Where it applies its running statistics, PyTorch computes it."""


class BatchNorm2d(_BatchNorm, nn.BatchNorm2d):
    """Stands in for `torch.nn.BatchNorm2d`. Where it applies its running statistics, PyTorch computes it."""


class BatchNorm3d(_BatchNorm, nn.BatchNorm3d):
    """Stands in for `torch.nn.BatchNorm3d`. Where it applies its running statistics, PyTorch computes it."""
