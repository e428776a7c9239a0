"""What needs private or experimental names of torch, Triton or transformers, and is turned off if one is missing.

A name is spelt "module:attribute.path". Only looking it up is guarded here, so no kernel's failure can be hidden.
"""

import logging
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

Need = str | Callable[[], object]
"""A name, or a trial that raises if what cannot be named has changed, such as an attribute of an instance."""

FEATURES: dict[str, "Feature"] = {}

log = logging.getLogger("opweld")


class Feature:
    """`instead` says what happens without it. `needs` are looked up when `is_on` is first asked, and not before."""

    def __init__(self, name: str, instead: str, *needs: Need, on_request: bool = False) -> None:
        """One that is `on_request` is not reported until something has asked for it."""
        self.name, self.instead, self.needs, self.on_request = name, instead, list(needs), on_request
        self._unchecked = needs
        self._obstacle: str | None = None
        FEATURES[name] = self

    @property
    def is_on(self) -> bool:
        if self._unchecked:
            for need in self._unchecked:
                if isinstance(need, str):
                    self._find(need)
                elif not self._obstacle:
                    with self.attempt():
                        need()
            self._unchecked = ()
        return self._obstacle is None

    @property
    def reason(self) -> str | None:
        """Why it is off, and what happens instead."""
        return None if self.is_on else f"{self._obstacle}, so {self.instead}"

    def require(self) -> None:
        """For a caller that has no other way."""
        if not self.is_on:
            raise RuntimeError(f"opweld has turned off {self.name}: {self._obstacle}")

    def get(self, name: str, otherwise: Any = None) -> Any:
        """In place of an import. Names that differ between releases are joined by " or ".

        A missing one turns the feature off, and gives `otherwise` or a class that has no instances.
        """
        self.needs.append(name)
        found = self._find(name)
        return otherwise or type(name, (Missing,), {}) if found is Missing else found

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """For setting the feature up, and never for running it. An error ends the block and turns the feature off."""
        try:
            yield
        except Exception as error:
            log.debug("could not set up %s", self.name, exc_info=True)
            self.turn_off(str(error) if type(error) is Untested else f"setting it up raised {error!r}")

    def turn_off(self, obstacle: str) -> None:
        if self._obstacle is None:
            self._obstacle = obstacle
            log.warning("opweld has turned off %s: %s, so %s", self.name, obstacle, self.instead)

    def _find(self, name: str) -> Any:
        for spelling in name.split(" or "):
            try:
                return pkgutil.resolve_name(spelling)
            except Exception:  # Importing another library's module can raise anything.
                log.debug("could not find %s", spelling, exc_info=True)
        self.turn_off(f"{name.replace(':', '.')} is missing")
        return Missing


class Untested(Exception):
    """Raised by a trial, with the whole of its reason."""


class Missing(Exception):
    """Stands for a missing name in `isinstance`, in `except`, or in a branch of a kernel that is not compiled."""

    def __new__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(f"opweld needs {cls.__name__.replace(':', '.')} here, which is missing")


def turned_off() -> dict[str, str]:
    """The reason for each feature that is off, of those whose modules have been imported."""
    wanted = [feature for feature in list(FEATURES.values()) if not (feature.on_request and feature._unchecked)]
    return {feature.name: feature.reason for feature in wanted if feature.reason}
