"""The norm modules of `torch.nn`, computed by mvn. Arguments, attributes and state dicts are inherited.

Pickled models name this module and its classes.
"""

from torch import Tensor, nn

from mvnorm.torch._functional import group_norm, instance_norm, layer_norm, rms_norm


class LayerNorm(nn.LayerNorm):
    """Stands in for `torch.nn.LayerNorm`."""

    def forward(self, input: Tensor) -> Tensor:
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(nn.RMSNorm):
    """Stands in for `torch.nn.RMSNorm`."""

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.normalized_shape, self.weight, self.eps)


class GroupNorm(nn.GroupNorm):
    """Stands in for `torch.nn.GroupNorm`."""

    def forward(self, input: Tensor) -> Tensor:
        return group_norm(input, self.num_groups, self.weight, self.bias, self.eps)


class _InstanceNorm(nn.modules.instancenorm._InstanceNorm):
    """PyTorch's `forward` checks the input and gives it a batch axis, then calls this."""

    def _apply_instance_norm(self, input: Tensor) -> Tensor:
        if self.track_running_stats or self.running_mean is not None:
            with_running_statistics: Tensor = super()._apply_instance_norm(input)
            return with_running_statistics
        return instance_norm(input, weight=self.weight, bias=self.bias, eps=self.eps)


class InstanceNorm1d(_InstanceNorm, nn.InstanceNorm1d):
    """Stands in for `torch.nn.InstanceNorm1d`. With running statistics, PyTorch computes it."""


class InstanceNorm2d(_InstanceNorm, nn.InstanceNorm2d):
    """Stands in for `torch.nn.InstanceNorm2d`. With running statistics, PyTorch computes it."""


class InstanceNorm3d(_InstanceNorm, nn.InstanceNorm3d):
    """Stands in for `torch.nn.InstanceNorm3d`. With running statistics, PyTorch computes it."""
