"""The files of a checkpoint, in a folder or on the hub."""

import contextlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoConfig
from transformers.utils import CONFIG_NAME, cached_file, has_file

from opweld.quantization.checkpoints.refusals import malformed


@dataclass(frozen=True)
class Files:
    name: str
    revision: str | None = None
    stem: str = "model"
    """Of the files with the weights."""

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

    def diffusers_config(self) -> dict[str, Any] | None:
        with contextlib.suppress(ValueError):  # `config` words what is wrong with it
            config = self.json(CONFIG_NAME) or {}
            return config if "_diffusers_version" in config and "_class_name" in config else None
        return None

    def config(self) -> Any:
        try:
            return AutoConfig.from_pretrained(self.name, revision=self.revision, trust_remote_code=False)
        except OSError as error:
            if isinstance(error.__context__, json.JSONDecodeError | UnicodeDecodeError):
                raise ValueError(str(error)) from error
            raise
        except (StrictDataclassError, AttributeError, TypeError, KeyError) as error:
            _check_config(self.json(CONFIG_NAME) or {})
            raise ValueError(f"{CONFIG_NAME} is malformed: {' '.join(str(error).split())}") from error

    def tensors(self, other_stem: str | None = None) -> dict[str, Tensor]:
        """They are mapped, not read."""
        tensors: dict[str, Tensor] = {}
        for file in self._weight_files(other_stem):
            shard = self.read(file)
            if twice := shard.keys() & tensors.keys():
                raise ValueError(f"{min(twice)} is in {file} and in another shard")
            tensors |= shard
        return tensors

    def has_packed_weights(self) -> bool:
        """Looks only in a folder: on the hub, it would take a download of every dense model."""
        for path in Path(self.name).glob("model*.safetensors"):
            with contextlib.suppress(SafetensorError), safe_open(path, "pt") as file:
                if any(key.endswith(".header") for key in file.keys()):  # noqa: SIM118
                    return True
        return False

    def _weight_files(self, other_stem: str | None) -> list[str]:
        single, index = f"{self.stem}.safetensors", f"{self.stem}.safetensors.index.json"
        shards = self._shards(index)
        if single not in shards and self.find(single):
            # A save of shards leaves an older single file behind. A save of a single file leaves only the index.
            if any(has_file(self.name, shard, revision=self.revision) for shard in shards):
                raise ValueError(
                    f"it is ambiguous: it has both {single} and the shards of {index}. Delete whichever is stale"
                )
            return [single]
        if not shards and not other_stem:
            raise ValueError(f"it has neither {single} nor {index}")
        return shards or [f"{other_stem}.safetensors"]

    def _shards(self, name: str) -> list[str]:
        if (index := self.json(name)) is None:
            return []
        places = index.get("weight_map")
        if not (isinstance(places, dict) and places and all(isinstance(file, str) for file in places.values())):
            raise malformed(f"weight_map in {name}", places, "an object with each tensor's file")
        return sorted(set(places.values()))

    def read(self, file: str) -> dict[str, Tensor]:
        if (path := self.find(file)) is None:
            raise ValueError(f"the file {file} is missing")
        try:
            return load_file(path)
        except SafetensorError as error:
            raise ValueError(f"the file {file} is damaged: {error}") from error


def _check_config(config: dict[str, Any]) -> None:
    """Names the keys that transformers trips over without naming them."""
    for key, value in config.items():
        if key == "quantization_config" and not isinstance(value, dict | None):
            raise malformed(key, value, "a JSON object")
        if key in ("dtype", "torch_dtype") and isinstance(value, str) and not hasattr(torch, value):
            raise malformed(key, value, "the name of a dtype")
        if isinstance(value, dict):
            _check_config(value)
