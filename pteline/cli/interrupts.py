"""Ending soon after Ctrl-C."""

import os
import signal
import threading

from pteline.cli.terminal import Terminal
from pteline.errors import PtelineError

INTERRUPTED = PtelineError("Interrupted. Finished steps are kept.")

_GRACE_SECONDS = 1.5


def end_soon_after_an_interrupt(terminal: Terminal) -> None:
    """Prefect's threads would retry for half a minute. A run is safe to kill at any point, and guards clean up."""

    def end() -> None:
        terminal.error(INTERRUPTED)
        os._exit(INTERRUPTED.exit_code)

    def interrupt(*_: object) -> None:
        (timer := threading.Timer(_GRACE_SECONDS, end)).daemon = True
        timer.start()
        raise KeyboardInterrupt

    for number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) is signal.default_int_handler:
            signal.signal(number, interrupt)
