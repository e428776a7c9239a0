"""transformers' continuous batching, on opweld's engine."""

from collections.abc import Mapping, Sequence
from typing import Any

from transformers import ContinuousBatchingConfig, GenerationConfig
from transformers.generation.continuous_batching.requests import GenerationOutput

from opweld.hf.batching.limits import limits_of
from opweld.hf.batching.manager import Manager
from opweld.hf.batching.model import Programs
from opweld.hf.batching.unsupported import Unsupported
from opweld.hf.batching.whole_batch import generate_batch
from opweld.hf.methods import Method, original, replace_method, restore_method
from opweld.hf.steps import Notices

_INIT, _GENERATE, _DESTROY = "init_continuous_batching", "generate_batch", "destroy_cached_continuous_batching_manager"
_STORED = ("model", "format", "options", "originals", "is_installed")


class Batching:
    """Stands in for a model's methods of continuous batching. Its context manager calls the first of them."""

    def __init__(self, model: Any, format: str, options: Mapping[str, Any]) -> None:
        self.__setstate__(dict(zip(_STORED, (model, format, dict(options), {}, False), strict=True)))

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the model compiles and allocates for itself."""
        return {name: vars(self)[name] for name in _STORED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.model, self.format, self.options, self.originals, self.is_installed = (state[name] for name in _STORED)
        self.kept: Manager | None = None
        self._notices = Notices(f"opweld.accelerate: {type(self.model).__name__}'s continuous batching")
        self._programs = Programs(self.model, self.format, self.options, self._notices)

    def install(self) -> None:
        self.originals = {name: replace_method(self.model, name, method) for name, method in self._stand_ins().items()}
        self.model._opweld_batching, self.is_installed = self, True

    def uninstall(self) -> None:
        if self.kept:
            self.kept.destroy()
        for name, method in self._stand_ins().items():
            restore_method(self.model, name, method, self.originals.get(name))
        del self.model._opweld_batching
        self.is_installed = False

    def _stand_ins(self) -> dict[str, Method]:
        return {_INIT: self._init, _GENERATE: self._generate, _DESTROY: self._destroy}

    def _original(self, name: str) -> Method:
        return original(self.model, name, self.originals.get(name))

    def _init(
        self,
        generation_config: GenerationConfig | None = None,
        continuous_batching_config: ContinuousBatchingConfig | None = None,
        workload_hints: Any = None,
    ) -> Any:
        if self._can_run():
            return self._manager(generation_config, continuous_batching_config)
        return self._original(_INIT)(generation_config, continuous_batching_config, workload_hints)

    def _destroy(self) -> None:
        if self.kept:
            self.kept.destroy()
        self._original(_DESTROY)()

    def _can_run(self) -> bool:
        if not self.is_installed:
            return False
        try:
            with self._programs.session():
                self._programs.load()
        except Unsupported as reason:
            self._notices.give(f"it is left to transformers' own engine, since {reason}")
            return False
        return True

    def _manager(self, generation: GenerationConfig | None, batching: ContinuousBatchingConfig | None) -> Manager:
        generation = generation or self.model.generation_config
        batching = batching or getattr(generation, "continuous_batching_config", None)
        if self.kept and batching in (None, self.kept.continuous_batching_config):
            self.kept.generation_config = generation
            return self.kept
        self._destroy()
        batching = batching or ContinuousBatchingConfig()
        return Manager(
            self.model, self._programs, generation, batching, limits_of(batching, self._notices), self._notices
        )

    def _generate(
        self,
        inputs: Sequence[Sequence[int]],
        generation_config: GenerationConfig | None = None,
        continuous_batching_config: ContinuousBatchingConfig | None = None,
        record_timestamps: bool = False,
        progress_bar: bool = False,
        persistent_manager: bool = False,
        warmup: bool = True,
        **settings: Any,
    ) -> dict[str, GenerationOutput]:
        if not self._can_run():
            options = (record_timestamps, progress_bar, persistent_manager, warmup)
            return self._original(_GENERATE)(
                inputs, generation_config, continuous_batching_config, *options, **settings
            )
        manager = self._manager(generation_config, continuous_batching_config)
        is_disposable = not persistent_manager and manager is not self.kept
        try:
            return generate_batch(manager, inputs, settings, record_timestamps, progress_bar, is_disposable)
        finally:
            manager.stop(hard_stop=True, keep_for_next_session=persistent_manager)
            if not persistent_manager:
                manager.destroy()
