"""One SIGTERM stops every worker in the process."""

import asyncio
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_stops: set[Callable[[], None]] = set()


@contextmanager
def on_sigterm(stop: Callable[[], None]) -> Iterator[None]:
    """By default SIGTERM would kill the process in the middle of a tool. A host's handler is left alone."""
    loop = asyncio.get_running_loop()

    def stop_all(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # A second one ends the process.
        for each in _stops:
            loop.call_soon_threadsafe(each)

    ours = (
        threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    )
    if ours:
        signal.signal(signal.SIGTERM, stop_all)
    _stops.add(stop)
    try:
        yield
    finally:
        _stops.discard(stop)
        if ours:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
