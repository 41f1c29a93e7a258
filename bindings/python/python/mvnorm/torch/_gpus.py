"""Which of PyTorch's `cuda` devices mvn has kernels for."""

import torch

_OLDEST = (7, 5)

_answers: dict[int, bool] = {}


def has_kernels(ordinal: int) -> bool:
    """ROCm's devices are called `cuda` too. A compiler may trace for a GPU that this machine lacks."""
    if ordinal not in _answers:
        is_absent = not 0 <= ordinal < torch.cuda.device_count()
        _answers[ordinal] = not torch.version.hip and (
            is_absent or torch.cuda.get_device_capability(ordinal) >= _OLDEST
        )
    return _answers[ordinal]


# `torch.compiler.assume_constant_result` does only this, but takes seconds to import the compiler.
vars(has_kernels)["_dynamo_marked_constant"] = True
