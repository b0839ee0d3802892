"""Holds back Ctrl-C, and other signals whose handlers may raise, during work that must not stop."""

import contextlib
import ctypes
import functools
import logging
import signal
import threading
from collections.abc import Callable, Iterator

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM")
_NUMBERS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


class Deferral:
    """Between `start` and `release`, signals are noted and their handlers do not run."""

    def __init__(self, notice: str) -> None:
        """The first Ctrl-C logs `notice`. A signal that comes twice is handled at once."""
        self._notice: str | None = notice
        self._handlers = contextlib.ExitStack()
        self._waiting: list[int] = []
        # This function of Python's C API marks a signal as pending. `signal.raise_signal` would
        # run its handler at once.
        self._resend = map(ctypes.pythonapi.PyErr_SetInterruptEx, self._waiting)

    def start(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            return  # Python runs signal handlers only in the main thread.
        for number in _NUMBERS:
            handler = signal.getsignal(number)
            # asyncio learns of a signal through a wakeup file, so it would see a resent one twice.
            if callable(handler) and getattr(handler, "__module__", "") != "asyncio.unix_events":
                self._handlers.callback(signal.signal, number, handler)
                signal.signal(number, functools.partial(self._note, handler))

    def insist(self) -> None:
        """Defers every later signal, even one that comes twice."""
        self._notice = None

    def release(self) -> Iterator[object]:
        """Restores the handlers, and returns an iterator that sends the noted signals again.

        Python runs handlers at calls and at the ends of loops, and unpacking is neither. So if a
        function returns straight after `[*deferral.release()]`, the handlers run in its caller,
        once that has stored the result.
        """
        try:
            self._handlers.close()
        except KeyboardInterrupt:  # Ctrl-C came just as its handler was restored.
            self._waiting.append(signal.SIGINT)
        return self._resend

    def _note(self, handler: Callable[..., object], number: int, frame: object) -> None:
        if number not in self._waiting:
            self._waiting.append(number)
            if self._notice and number == signal.SIGINT:
                logging.getLogger("jzch").warning(self._notice)
        elif self._notice:
            self._waiting.remove(number)
            handler(number, frame)


@contextlib.contextmanager
def deferred(notice: str) -> Iterator[None]:
    """Holds signals back until the block ends."""
    deferral = Deferral(notice)
    try:
        deferral.start()
        yield
    finally:
        list(deferral.release())
