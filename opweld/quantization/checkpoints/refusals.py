"""The wording of what is wrong with a checkpoint."""

import contextlib
import re
import reprlib
from collections.abc import Collection, Iterator


def unsupported(what: str, came: object, supported: Collection[object] = ()) -> ValueError:
    only = f", only {', '.join(map(repr, supported))}" if supported else ""
    return ValueError(f"{what} is {_brief(came)}, which is not supported{only}")


def malformed(what: str, came: object, needed: str) -> ValueError:
    return ValueError(f"{what} is {_brief(came)}, but must be {needed}")


def listed(keys: Collection[str]) -> str:
    return f"{min(keys)} is" if len(keys) == 1 else f"{min(keys)} and {len(keys) - 1} more are"


@contextlib.contextmanager
def naming(name: str) -> Iterator[None]:
    """Puts a tensor's name in place of the function's at the start of an error."""
    try:
        yield
    except (ValueError, TypeError) as error:
        raise ValueError(f"{name}: {re.sub(r'^opweld[.A-Za-z_]*: ', '', str(error))}") from error


def _brief(value: object) -> str:
    return reprlib.repr(value) if isinstance(value, dict | list) else repr(value)
