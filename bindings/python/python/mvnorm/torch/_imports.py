"""Imports a module of mvn's only in programs that import the one that it extends."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def follow(leader: str, follower: str) -> None:
    """Imports `follower` as soon as `leader` has been imported."""
    if leader in sys.modules:
        import_module(follower)
    else:
        sys.meta_path.insert(0, _Finder(leader, follower))


class _Finder:
    """Finds the leader as the other finders do. It stays, since another thread may be walking the list of them."""

    def __init__(self, leader: str, follower: str) -> None:
        self._leader, self._follower = leader, follower

    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._leader:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec: Any = finder.find_spec(name, path, target)
            if spec is not None:
                spec.loader = _Loader(spec.loader, self._follower)
                return spec
        return None


class _Loader:
    def __init__(self, loader: Any, follower: str) -> None:
        self._loader, self._follower = loader, follower

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        import_module(self._follower)
