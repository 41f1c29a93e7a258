"""Finds the functions that tell the native module about a tensor's storage, so that it need not link to PyTorch."""

import ctypes

import torch

_NAMES = "aoti_torch_get_storage_offset", "aoti_torch_get_storage_size"


def queries() -> list[int | None] | None:
    """Their addresses. Windows does not look for a name in the libraries that a library needs, so it gives None."""
    try:
        library = ctypes.CDLL(torch._C.__file__)
        return [ctypes.cast(library[name], ctypes.c_void_p).value for name in _NAMES]
    except (OSError, AttributeError):
        return None
