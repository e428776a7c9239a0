"""Runs an engine in a thread of its own, for callers in any other."""

import atexit
import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Iterable, Iterator

from opweld.engine.core import Engine
from opweld.engine.request import Request

log = logging.getLogger("opweld")


class Worker:
    def __init__(
        self,
        engine: Engine,
        deliver: Callable[[list[Request]], None],
        session: Callable[[], contextlib.AbstractContextManager[object]],
    ) -> None:
        """`deliver` gets the requests that have news, in the thread. That runs within `session()`."""
        self.engine, self._deliver, self._session = engine, deliver, session
        self.fatal_error: BaseException | None = None
        self.is_running = False
        self._changed = threading.Condition()
        self._orders: list[tuple[Callable[[Request], None], Request]] = []
        self._thread: threading.Thread | None = None
        self._pausers: list[int] = []
        self._is_resting = self._stops = self._aborts = self._keeps_memory = False

    def start(self) -> None:
        with self._changed, contextlib.ExitStack() as session:
            session.enter_context(self._session())  # Here, so that the model is as it will be when this returns.
            self.fatal_error, self.is_running, self._stops, self._aborts = None, True, False, False
            # A daemon, or a program that forgets to stop it would never end.
            run = functools.partial(self._run, session.pop_all())
            self._thread = threading.Thread(target=run, name="opweld-engine", daemon=True)
            atexit.register(self._end_with_the_program)
            self._thread.start()

    def submit(self, requests: Iterable[Request]) -> str | None:
        """They are scheduled together. Returns the reason if they are refused."""
        with self._changed:
            if self.fatal_error is not None:
                return f"the engine has stopped, after {self.fatal_error!r}"
            if self.is_running and self._stops:
                return "the engine is stopping"
            self._orders += [(self.engine.add, request) for request in requests]
            self._changed.notify_all()
        return None

    def cancel(self, requests: Iterable[Request]) -> None:
        with self._changed:
            self._orders += [(self.engine.cancel, request) for request in requests]
            self._changed.notify_all()

    def stop(self, abort: bool, keep_memory: bool) -> None:
        """The requests that it has are finished first, or with `abort` are failed."""
        with self._changed:
            if threading.get_ident() in self._pausers:
                raise RuntimeError("opweld: the engine cannot be stopped within a pause, which it would wait for")
            self._stops, self._aborts, self._keeps_memory = True, self._aborts or abort, keep_memory
            if not (self.is_running or keep_memory):
                self.engine.release()
            self._changed.notify_all()

    def join(self, timeout: float | None = None) -> None:
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join(timeout)

    @contextlib.contextmanager
    def paused(self, release_memory: bool) -> Iterator[int | None]:
        with self._changed:
            if not self.is_running:
                raise RuntimeError("opweld: the engine cannot be paused, since it is not running")
            self._pausers.append(threading.get_ident())
            self._changed.notify_all()
        try:
            with self._changed:
                self._changed.wait_for(lambda: self._is_resting or not self.is_running)
                released = self.engine.release() if release_memory else None
            yield released
        finally:
            with self._changed:
                self._pausers.remove(threading.get_ident())
                self._changed.notify_all()

    def _run(self, session: contextlib.ExitStack) -> None:
        reason = "the engine was stopped before it had finished"
        try:
            while self._turn():
                pass
        except BaseException as error:
            log.exception("opweld: the engine has failed, and with it every request")
            self.fatal_error = error.with_traceback(None)  # Its frames would keep the cache.
            reason = f"the engine failed with {error!r}"
        with self._changed:
            atexit.unregister(self._end_with_the_program)
            self._stops, unfinished = True, []
            try:
                with session:
                    unfinished = self._abandon(reason)
                    if self.fatal_error is not None or not self._keeps_memory:
                        self.engine.release()
            finally:
                self._deliver(unfinished)
                self.is_running = False
                self._changed.notify_all()
                self._deliver([])  # Whoever waits for a result learns that none will come.

    def _end_with_the_program(self) -> None:
        """Python would kill the thread within one of torch's calls, which aborts the process."""
        self.stop(abort=True, keep_memory=False)
        self.join()

    def _turn(self) -> bool:
        engine = self.engine
        with self._changed:
            self._changed.wait_for(lambda: self._orders or self._pausers or self._stops or engine.has_work)
            orders, self._orders = self._orders, []
            pauses, stops, aborts = bool(self._pausers), self._stops, self._aborts
        for order, request in orders:
            order(request)
        if pauses:
            self._deliver(engine.rest())
            with self._changed:
                self._is_resting = True
                self._changed.notify_all()
                self._changed.wait_for(lambda: not self._pausers or self._aborts)
                self._is_resting = False
        elif aborts or (stops and not engine.has_work):
            return False
        elif engine.has_work:
            self._deliver(engine.step())
        return not (pauses and aborts)

    def _abandon(self, reason: str) -> list[Request]:
        orders, self._orders = self._orders, []
        for order, request in orders:
            order(request)
        return self.engine.abandon(reason)
