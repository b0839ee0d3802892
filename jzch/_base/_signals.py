"""Holds back Ctrl-C, and other signals whose handlers may raise, during work that must not stop."""

import _thread
import contextlib
import functools
import importlib
import itertools
import logging
import operator
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

# `signal` wraps these functions in Python ones, inside which a handler may run.
_NATIVE: Any = importlib.import_module("_signal")
_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM")
_NUMBERS = [int(getattr(signal, name)) for name in _NAMES if hasattr(signal, name)]


class Hold:
    """After `start`, handlers wait until `release` is exhausted.

    Python runs handlers at calls and at the ends of loops. `[*hold.release]` is neither, so if a
    `return` follows it, they run in the caller, after it has stored the result.
    """

    def __init__(self, notice: str) -> None:
        """The first signal logs the `notice`. One that comes twice does not wait."""
        self._notice: str | None = notice
        self._restores: list[Callable[[], object]] = []
        self._waiting: dict[int, Callable[[], object]] = {}
        self._sends: list[Callable[[], object]] = []
        self.release = map(operator.call, itertools.chain(self._restores, self._sends))

    def start(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            return  # No handler runs there.
        for number in _NUMBERS:
            handler = _NATIVE.getsignal(number)
            # The loop of asyncio is woken apart from its handler, and so would hear of it twice.
            if callable(handler) and getattr(handler, "__module__", "") != "asyncio.unix_events":
                self._restores.append(functools.partial(_NATIVE.signal, number, handler))
                _NATIVE.signal(number, functools.partial(self._note, handler))

    def insist(self) -> None:
        """From now on, a signal that comes twice waits too."""
        self._notice = None

    def _note(self, handler: Callable[..., object], number: int, frame: object) -> None:
        if number not in self._waiting:
            self._waiting[number] = functools.partial(
                _thread.interrupt_main, signal.Signals(number)
            )
            self._sends.append(self._waiting[number])
            if self._notice and number == signal.SIGINT:
                logging.getLogger("jzch").warning(self._notice)
        elif self._notice:
            self._sends.remove(self._waiting.pop(number))
            handler(number, frame)


@contextlib.contextmanager
def held(notice: str) -> Iterator[None]:
    """Handlers run as the block ends."""
    hold = Hold(notice)
    try:
        hold.start()
        yield
    finally:
        list(hold.release)
