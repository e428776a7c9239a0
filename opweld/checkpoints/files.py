"""The files of a checkpoint, in a folder or on the hub."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file


@dataclass(frozen=True)
class Files:
    name: str
    revision: str | None = None

    def find(self, file: str) -> str | None:
        return cached_file(self.name, file, revision=self.revision, _raise_exceptions_for_missing_entries=False)

    def json(self, file: str) -> dict[str, Any] | None:
        if (path := self.find(file)) is None:
            return None
        try:
            content = json.loads(Path(path).read_bytes())
        except ValueError as error:
            raise ValueError(f"{file} is not valid JSON: {error}") from error
        if not isinstance(content, dict):
            raise ValueError(f"{file} does not hold a JSON object")
        return content

    def tensors(self, other_stem: str | None = None) -> dict[str, Tensor]:
        """They are mapped, not read. As in transformers, a single file goes before an index that may be stale."""
        if self.find(SAFE_WEIGHTS_NAME):
            return self._read(SAFE_WEIGHTS_NAME)
        if index := self.json(SAFE_WEIGHTS_INDEX_NAME):
            tensors: dict[str, Tensor] = {}
            for file in sorted(set(index.get("weight_map", {}).values())):
                shard = self._read(file)
                if twice := shard.keys() & tensors.keys():
                    raise ValueError(f"{min(twice)} is in {file} and in another shard")
                tensors |= shard
            return tensors
        if other_stem:
            return self._read(f"{other_stem}.safetensors")
        raise ValueError(f"it has neither {SAFE_WEIGHTS_NAME} nor {SAFE_WEIGHTS_INDEX_NAME}")

    def _read(self, file: str) -> dict[str, Tensor]:
        if (path := self.find(file)) is None:
            raise ValueError(f"the file {file} is missing")
        try:
            return load_file(path)
        except SafetensorError as error:
            raise ValueError(f"the file {file} is damaged: {error}") from error
