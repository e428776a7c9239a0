"""Find out what the backend did in a real compilation, whose mode and options `opweld.explain` cannot know."""

import contextlib
import logging
from collections.abc import Iterator

from opweld.graph_passes.report import Report


class _Collector(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.total = Report()

    def emit(self, record: logging.LogRecord) -> None:
        for report in record.args or ():
            if isinstance(report, Report):
                self.total.add(report)


@contextlib.contextmanager
def recorded_rewrites() -> Iterator[Report]:
    """The sum of the reports that the backend logs for the graphs compiled in this block."""
    log, collector = logging.getLogger("opweld"), _Collector()
    level = log.level
    log.setLevel(logging.INFO)
    log.addHandler(collector)
    try:
        yield collector.total
    finally:
        log.removeHandler(collector)
        log.setLevel(level)
