"""Holds back Ctrl-C, and other signals whose handlers may raise, during work that must not stop."""

import _thread
import contextlib
import functools
import importlib
import itertools
import logging
import operator
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

# The public `signal.signal` is a Python function around this C one. A handler that it has just
# restored could raise inside it, and the caller would lose its result.
_set_handler: Any = importlib.import_module("_signal").signal
_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM")
_NUMBERS = [int(getattr(signal, name)) for name in _NAMES if hasattr(signal, name)]


class Deferral:
    """After `start`, signals are noted, and their handlers wait until `release` is exhausted.

    `release` is an iterator that restores the handlers and sends the noted signals again, with no
    Python code in between. Python runs handlers at calls and at the ends of loops, and unpacking is
    neither. So if a function returns straight after `[*deferral.release]`, the handlers run in its
    caller, once that has stored the result.
    """

    def __init__(self, notice: str) -> None:
        """The first Ctrl-C logs `notice`. A signal that comes twice is handled at once."""
        self._notice: str | None = notice
        self._restores: list[Callable[[], object]] = []
        self._waiting: list[signal.Signals] = []
        # Unlike `signal.raise_signal`, `interrupt_main` only marks a signal as pending.
        resends = map(_thread.interrupt_main, self._waiting)
        self.release = itertools.chain(map(operator.call, self._restores), resends)

    def start(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            return  # Python runs signal handlers only in the main thread.
        for number in _NUMBERS:
            handler = signal.getsignal(number)
            # asyncio learns of a signal through a wakeup file, so it would see a resent one twice.
            if callable(handler) and getattr(handler, "__module__", "") != "asyncio.unix_events":
                self._restores.append(functools.partial(_set_handler, number, handler))
                signal.signal(number, functools.partial(self._note, handler))

    def insist(self) -> None:
        """Defers every later signal, even one that comes twice."""
        self._notice = None

    def _note(self, handler: Callable[..., object], number: int, frame: object) -> None:
        if number not in self._waiting:
            self._waiting.append(signal.Signals(number))
            if self._notice and number == signal.SIGINT:
                logging.getLogger("jzch").warning(self._notice)
        elif self._notice:
            self._waiting.remove(signal.Signals(number))
            handler(number, frame)


@contextlib.contextmanager
def deferred(notice: str) -> Iterator[None]:
    """Holds signals back until the block ends."""
    deferral = Deferral(notice)
    try:
        deferral.start()
        yield
    finally:
        list(deferral.release)


@contextlib.contextmanager
def never_lost() -> Iterator[None]:
    """Sends Ctrl-C again if it was raised where Python ignores errors.

    JAX has a callback in every garbage collection, which is such a place.
    """

    def hook(ignored: Any) -> None:
        if ignored.exc_type is KeyboardInterrupt:
            # As in `Deferral`, unpacking lets this hook return before the handler runs.
            _ = [*map(_thread.interrupt_main, [signal.SIGINT])]
        else:
            previous(ignored)

    previous, sys.unraisablehook = sys.unraisablehook, hook
    try:
        yield
    finally:
        sys.unraisablehook = previous
