"""The backend `mvnorm` of `torch.compile`: one pass over Dynamo's graph, and then Inductor.

The pass runs before autograd, so a formula brings its own gradient. It leaves calls of `mvnorm::evaluate` in the graph,
so PyTorch's caches key on the formulas. Importing this imports no compiler.
"""

import sys
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from typing import Any

import torch
from torch import fx

from mvnorm.torch._compile.report import CompileReport, publish

__all__ = ["CompileReport", "backend", "register"]

_NAME = "mvnorm"
_OPTIONS = {"mvnorm.take_all": False, "mvnorm.exact_layouts": False}


def backend(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    name: str | None = None,
) -> Callable[..., Any]:
    own = _OPTIONS | {key: value for key, value in (options or {}).items() if key.startswith(_NAME)}
    for key, value in own.items():
        if key not in _OPTIONS or not isinstance(value, bool):
            raise ValueError(f"options has {key!r}: {value!r}; mvn's options are {' and '.join(_OPTIONS)}, each a bool")
    others = {key: value for key, value in (options or {}).items() if key not in own}
    if (private := inductor()) is None:
        return torch._inductor.compile(module, inputs, torch._inductor.list_mode_options(mode or "default") | others)

    from mvnorm.torch._compile.formulas import use_formulas

    compiler = private.Compiler(mode, others, name)
    notes = use_formulas(module, compiler, takes_all=own["mvnorm.take_all"], is_exact=own["mvnorm.exact_layouts"])
    compiled = compiler(module, inputs)
    # Not before, since Inductor may have Dynamo start again.
    publish(notes)
    return compiled


def _reset() -> None:
    """`torch.compiler.reset` calls this, to free the CUDA graphs."""
    if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
        trees.reset_cudagraph_trees()


vars(backend)["reset"] = _reset


@cache
def inductor() -> Any:
    """The module that uses PyTorch's private parts, or None if this version lacks one."""
    import_module("torch._inductor")
    try:
        return import_module("mvnorm.torch._compile.private")
    except (ImportError, AttributeError) as error:
        warnings.warn(f"mvnorm's backend is plain Inductor with PyTorch {torch.__version__}: {error}", stacklevel=2)
        return None


def register() -> None:
    """An installed package has an entry point instead, which spares each import the seconds that Dynamo's takes."""
    if not entry_points(group="torch_dynamo_backends", name=_NAME):
        import_module("torch._dynamo").register_backend(backend, name=_NAME)
