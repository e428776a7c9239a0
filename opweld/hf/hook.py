"""Registers the implementations named "opweld" when transformers loads its models, which takes it seconds."""

import importlib.util
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

_WATCHED = "transformers.modeling_utils"
_OLDEST_RELEASE = (5, 17)


def register_with_transformers() -> None:
    if _WATCHED in sys.modules:
        _register()
    else:
        sys.meta_path.insert(0, _Watcher())


def _register() -> None:
    import transformers

    # An older release has other interfaces, and must keep working for those who use opweld without it.
    if tuple(map(int, transformers.__version__.split(".")[:2])) >= _OLDEST_RELEASE:
        for name in ("attention", "experts"):
            importlib.import_module(f"opweld.hf.{name}")


class _Watcher(MetaPathFinder, Loader):
    def __init__(self) -> None:
        self._searching = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != _WATCHED or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec:
            spec.loader_state, spec.loader = spec.loader, self
        return spec

    def exec_module(self, module: ModuleType) -> None:
        spec = module.__spec__
        assert spec
        spec.loader = module.__loader__ = spec.loader_state
        spec.loader_state.exec_module(module)
        _register()
