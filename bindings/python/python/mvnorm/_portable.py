"""Whether calls do without the launches that need most of a GPU to themselves."""

import sys

_choice: bool | None = None


def set_portable(on: bool | None) -> None:
    """Has every later call in the process plan no cooperative launch and no cluster of more than 8 blocks.

    None, the default, means on while `torch.distributed` has several ranks: such a launch can deadlock against NCCL.
    """
    if on is not None and not isinstance(on, bool):
        raise TypeError(f"expected True, False or None, not {on!r}")
    global _choice
    _choice = on


def is_portable() -> bool:
    """The native module asks this in each call whose plan depends on it."""
    if _choice is not None:
        return _choice
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not distributed.is_available() or not distributed.is_initialized():
        return False
    return bool(distributed.get_world_size() > 1)
