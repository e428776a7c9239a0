"""Adds opweld's parts to transformers as that loads its models, which takes it seconds."""

import importlib.util
import re
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

from opweld.custom_ops.runtime.features import Feature
from opweld.hf import deepseek_v4
from opweld.hf.patches import stand_ins

_INTERFACES = "transformers.modeling_utils"
_MODELS = re.compile(r"transformers\.models\.\w+\.modeling_\w+")
_OLDEST_RELEASE = (5, 17)


def register_with_transformers() -> None:
    sys.meta_path.insert(0, _Watcher())
    for name in filter(_is_watched, list(sys.modules)):
        _register(name)


def _is_watched(name: str) -> bool:
    return name == _INTERFACES or _MODELS.fullmatch(name) is not None


def _register(name: str) -> None:
    """This runs within the user's import, which must not fail for anything that goes wrong here."""
    if name == _INTERFACES:
        for part, setting in (("attention", "attn_implementation"), ("experts", "experts_implementation")):
            with Feature(f'{setting}="opweld"', "transformers does not know that name").attempt():
                if _is_supported():
                    importlib.import_module(f"opweld.hf.interfaces.{part}")
        return
    with Feature(f"the stand-ins for {name.rpartition('.')[2]}", "its own code is traced").attempt():
        if not _is_supported():
            return
        if name == deepseek_v4.MODELING:
            importlib.import_module("opweld.hf.deepseek_v4.stand_ins").stand_in(sys.modules[name])
        else:
            stand_ins.stand_in(sys.modules[name])


def _is_supported() -> bool:
    """An older release has other interfaces, and must keep working for those who use opweld without it."""
    import transformers

    return tuple(map(int, transformers.__version__.split(".")[:2])) >= _OLDEST_RELEASE


class _Watcher(MetaPathFinder, Loader):
    def __init__(self) -> None:
        self._searching: set[str] = set()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not _is_watched(name) or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.discard(name)
        if spec:
            spec.loader_state, spec.loader = spec.loader, self
        return spec

    def exec_module(self, module: ModuleType) -> None:
        spec = module.__spec__
        assert spec
        spec.loader = module.__loader__ = spec.loader_state
        spec.loader_state.exec_module(module)
        _register(spec.name)
