from collections.abc import Callable, Sequence
from typing import Any, TypeVar, final

_Result = TypeVar("_Result")

class Error(RuntimeError): ...

def cached_operations() -> int: ...
def clear_cache() -> None: ...
def compiled_kernels() -> int: ...
def noted(function: Callable[..., _Result], /, *arguments: object) -> _Result: ...

@final
class Formula:
    def __new__(cls, text: str) -> Formula: ...
    def names(self) -> tuple[list[str], list[str]]: ...
    def describe(
        self, options: tuple[object, ...], inputs: Sequence[tuple[str, str, Sequence[int]]], /
    ) -> tuple[list[int], list[tuple[str, str, int | None]]]: ...
    def saved_values(self, options: tuple[object, ...], inputs: Sequence[tuple[str, str, Sequence[int]]], /) -> int: ...

@final
class Backward:
    def __new__(
        cls,
        formula: Formula,
        options: tuple[object, ...],
        inputs: Sequence[tuple[str, str, Sequence[int]]],
        gradients: Sequence[tuple[str, str, Sequence[int] | None]],
        has_saved: bool,
        /,
    ) -> Backward: ...
    def reads(self) -> list[str]: ...
    def twins(self) -> list[tuple[str, str]]: ...
    def nodes(self) -> list[tuple[str, Any, list[int]]]: ...
    def results(self) -> list[tuple[str, int, bool]]: ...

@final
class Library:
    def __new__(
        cls,
        export: type | Callable[[Any], object],
        stream: Callable[[int], int],
        workspace: Callable[[Any, int], object],
        *,
        waits: bool = False,
    ) -> Library: ...
    def run(self, step: str, options: tuple[object, ...], arrays: dict[str, Any], shards: int = 0, /) -> None: ...
    def evaluate(
        self,
        formula: Formula,
        step: str,
        options: tuple[object, ...],
        read: dict[str, Any],
        fresh: dict[str, Any],
        given: dict[str, Any],
        /,
    ) -> None: ...

# Only in a build with the feature `bench`.
@final
class Prepared:
    def __new__(
        cls,
        tensors: dict[str, tuple[str, Sequence[int] | None, Sequence[int] | None]],
        *,
        device: int,
        axes: Sequence[int] | None,
        groups: int | None,
        mean: bool,
        scale_offset: float,
        activation: str | None,
        step: str,
    ) -> Prepared: ...
    def workspace_bytes(self) -> int: ...
    def launch(self, stream: int, buffers: dict[str, tuple[int, int]], *, epsilon: float) -> None: ...

@final
class Replayer:
    def __new__(
        cls,
        library: Library,
        tensor_classes: Sequence[type],
        constant_classes: Sequence[type],
        empty_on_cpu: Callable[..., object],
        empty_on_gpu: Callable[..., object],
        empty_beside: Callable[..., object],
        current_gpu: Callable[[], int],
    ) -> Replayer: ...
    def call(self, function: Callable[..., _Result], arguments: tuple[object, ...], modes: int, /) -> _Result: ...
