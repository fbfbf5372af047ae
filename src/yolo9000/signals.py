"""The signals that ask a command or a run to stop."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def handle_stop_signals(handler: Callable[..., None]) -> Iterator[None]:
    """Handle Ctrl-C, SIGTERM and a closing terminal. Under `nohup`, SIGHUP stays ignored."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    hangup = signal.Signals["SIGBREAK" if sys.platform == "win32" else "SIGHUP"]
    numbers += [hangup] * (signal.getsignal(hangup) != signal.SIG_IGN)
    with ExitStack() as restoring:
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                restoring.callback(signal.signal, number, signal.signal(number, handler))
        yield
