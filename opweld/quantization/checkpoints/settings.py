"""A quantisation config, in which every key must be accounted for: an unknown one may change what the numbers mean."""

from collections.abc import Collection, Mapping
from typing import Any

from opweld.quantization.checkpoints.harmless import HARMLESS
from opweld.quantization.checkpoints.refusals import malformed, unsupported

Block = tuple[int | None, int | None]
"""The outputs and inputs that share a scale. None stands for all."""

_TRANSFORMS = ("rotation", "rotation_config", "rotation_configs", "spinquant_config", "transform_config")
_KINDS: dict[type, str] = {dict: "a JSON object", list: "a list", str: "a string"}


class Settings:
    """One JSON object. Its errors name the key by its whole path, and a null counts as an absent key."""

    def __init__(self, values: Mapping[str, Any], ignored: Collection[str] = (), path: str = "") -> None:
        self._values = {key: value for key, value in values.items() if value is not None}
        self._ignored, self._path = ignored, path
        self._read: set[str] = set()

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def __bool__(self) -> bool:
        return bool(self._values)

    def name(self, key: str) -> str:
        return f"{self._path}.{key}".removeprefix(".")

    def first(self, *keys: str) -> str:
        """The one to read, of several names for a setting."""
        self._read.update(keys)
        return next((key for key in keys if key in self), keys[0])

    def get(self, key: str, kind: type = object, default: Any = None) -> Any:
        self._read.add(key)
        if key in self and not isinstance(self._values[key], kind):
            raise malformed(self.name(key), self._values[key], _KINDS[kind])
        return self._values.get(key, default)

    def choice(self, key: str, supported: Collection[Any], default: Any = None) -> Any:
        """The member of `supported` that the value is, so that "GEMM" gives "gemm" and 4.0 gives 4."""
        value = self.get(key, default=default)
        for each in supported:
            if each == value or (isinstance(value, str) and str(each).lower() == value.lower()):
                return each
        raise unsupported(self.name(key), value, supported)

    def flag(self, key: str, default: bool = False) -> bool:
        return self.choice(key, (True, False), default)

    def group_size(self, key: str) -> int | None:
        size = self.get(key, default=-1)
        if size != -1 and not _is_size(size):
            raise malformed(self.name(key), size, "a positive integer, or -1")
        return None if size == -1 else size

    def block(self, key: str) -> Block:
        block = self.get(key)
        if not (isinstance(block, list | tuple) and list(map(_is_size, block)) == [True, True]):
            raise malformed(self.name(key), block, "two positive integers")
        return block[0], block[1]

    def section(self, key: str) -> "Settings":
        return Settings(self.get(key, dict, {}), self._ignored, self.name(key))

    def sections(self, key: str) -> dict[str, "Settings"]:
        """For an object whose own keys are names of layers or of groups."""
        sections = {}
        for name, values in self.get(key, dict, {}).items():
            path = f"{self.name(key)}[{name!r}]"
            if not isinstance(values, dict | None):
                raise malformed(path, values, _KINDS[dict])
            sections[name] = Settings(values or {}, self._ignored, path)
        return sections

    def overridden(self, own: "Settings") -> "Settings":
        merged = Settings(self._values | own._values, self._ignored, own._path)
        merged._read |= self._read - own._values.keys()
        return merged

    def refuse_transforms(self) -> None:
        for key in _TRANSFORMS:
            if value := self.get(key):
                raise unsupported(self.name(key), value)

    def finish(self, *harmless: str) -> None:
        """Refuses any key that was not read, and is not harmless in every method or in this one."""
        self.refuse_transforms()
        for key, value in self._values.items():
            if key not in (*self._read, *HARMLESS, *harmless, *self._ignored) and value not in ({}, []):
                raise ValueError(
                    f"{self.name(key)} is an unknown setting, which may change what the weights mean. If you know"
                    f" that it does not, pass ignore_keys=[{key!r}] to opweld.load_quantized"
                )


def _is_size(value: object) -> bool:
    return type(value) is int and value > 0
