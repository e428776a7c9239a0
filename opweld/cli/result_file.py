"""A JSON Lines file of results, which only ever grows by whole lines."""

import contextlib
import fcntl
import json
import sys
from collections.abc import Callable, Iterator, Mapping
from io import FileIO
from pathlib import Path
from typing import Any

Write = Callable[[Mapping[str, Any]], None]

_OPENING = b'{"line": '


@contextlib.contextmanager
def writing_results(path: Path | None, take_earlier: Callable[[Any], None] | None = None) -> Iterator[Write]:
    """To standard output if there is no path.

    A file that is not empty is refused, unless `take_earlier` accepts each result in it, or raises a `ValueError`.
    """
    if path is None:
        yield _print
        return
    with FileIO(path, "a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"another run is writing to {path}") from None
        if path.stat().st_size:
            if take_earlier is None:
                raise ValueError(f"{path} is not empty: add --resume to go on with it, or name another file")
            _go_on_after(path, file, take_earlier)
        yield lambda result: _append(file, _line_of(result))


def _line_of(result: Mapping[str, Any]) -> bytes:
    return f"{json.dumps(result, ensure_ascii=False)}\n".encode()


def _print(result: Mapping[str, Any]) -> None:
    sys.stdout.buffer.write(_line_of(result))
    sys.stdout.buffer.flush()


def _append(file: FileIO, line: bytes) -> None:
    written = 0
    try:
        while written < len(line):
            written += file.write(line[written:])
    except OSError as error:  # The disk is full, say.
        if written:
            file.truncate(file.tell() - written)
        raise OSError(f"cannot write to {file.name}: {error.strerror}") from error


def _go_on_after(path: Path, file: FileIO, take: Callable[[Any], None]) -> None:
    with path.open("rb") as earlier:
        for number, line in enumerate(earlier, 1):
            is_ended = line.endswith(b"\n")
            try:
                result = json.loads(line)
            except ValueError:
                if not is_ended and _OPENING.startswith(line[: len(_OPENING)]):  # The machine went down in a write.
                    file.truncate(earlier.tell() - len(line))
                    return
                result = None
            try:
                take(result)
            except ValueError as error:
                raise ValueError(f"cannot resume {path}: its line {number} {error}") from None
    if not is_ended:
        _append(file, b"\n")
