"""Runs a module whose `forward` is not PyTorch's own as formulas, without a compiler.

```text
a call  →  a plan whose guards hold, or else a trace  →  the graph with formulas  →  direct launches
           plans                       capture           the backend's pass          calls
```

`trial` tells `patch` whether a module is worth swapping, and `exporting` serves `torch.export`.
"""

from collections import deque
from functools import wraps
from typing import Any

from torch import nn
from torch._C import _is_tracing
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch.compiler import is_compiling, is_dynamo_compiling

from mvnorm.torch._eager import exporting, plans
from mvnorm.torch._modes import is_transformed, is_watched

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
            if is_watched() or is_transformed() or get_eval_frame_callback() is not None:
                if is_dynamo_compiling() and (y := exporting.try_plain_norm(self, args, kwargs)) is not None:
                    return y
                if not _sees_operators():
                    return super(Traced, self).forward(*args, **kwargs)
            return plans.run(super(Traced, cls).forward, self, args, kwargs)

        cls._shared_plans, cls.forward = deque(maxlen=_MAX_SHARED_PLANS), forward


def _sees_operators() -> bool:
    """Whether all that watches is modes, which get mvn's operators. `make_fx` is such, unless its tensors are fake."""
    return not (is_compiling() or _is_tracing() or is_transformed() or get_eval_frame_callback() is not None)
