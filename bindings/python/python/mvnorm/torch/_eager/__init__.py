"""Runs a module whose `forward` is not PyTorch's own as formulas, without a compiler.

```text
a call  →  a plan whose guards hold, or else a trace  →  the graph with formulas  →  direct launches
           plans                       capture           the backend's pass          calls
```

`trial` tells `patch` whether a module is worth swapping.
"""

from collections import deque
from functools import wraps
from typing import Any

from torch import nn
from torch._C import _is_tracing, _len_torch_dispatch_stack, _len_torch_function_stack
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch.compiler import is_compiling

from mvnorm.torch._eager import plans
from mvnorm.torch._modes import has_only_a_default_device, is_transformed, is_watched

_MAX_SHARED_PLANS = 256


class Traced(nn.Module):
    """Comes before a module's own class among the bases. Pickled models name it."""

    _shared_plans: deque[plans.Plan]
    """Those of all the class's instances, so that the layers of a model are traced once."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if Traced not in cls.__bases__:
            return

        @wraps(super(Traced, cls).forward, updated=())
        def forward(self: Traced, /, *args: Any, **kwargs: Any) -> Any:
            if is_compiling() or _is_traced_by_another():
                return super(Traced, self).forward(*args, **kwargs)
            return plans.run(super(Traced, cls).forward, self, args, kwargs)

        cls._shared_plans, cls.forward = deque(maxlen=_MAX_SHARED_PLANS), forward


def _is_traced_by_another() -> bool:
    """A tracer or a transform gets the module's own code. A dispatch mode alone gets mvn's operators."""
    if get_eval_frame_callback() is not None or is_transformed():
        return True
    if not is_watched():
        return False
    has_function_mode = _len_torch_function_stack() > 0 and not has_only_a_default_device()
    return has_function_mode or _is_tracing() or not _len_torch_dispatch_stack()
