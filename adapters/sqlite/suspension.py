"""Defers Ctrl-Z while this process holds a write lock, which would otherwise block the server's writes."""

import signal
import sys
import threading


class SuspensionGuard:
    def __init__(self) -> None:
        self._lock_count = 0
        self._is_requested = False

    def install_handler(self) -> None:
        """Do nothing on another thread, as Python runs signal handlers only on the main one."""
        if sys.platform != "win32" and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTSTP, self._request_suspension)

    def add_lock(self) -> None:
        self._lock_count += 1

    def remove_lock(self) -> None:
        self._lock_count -= 1
        self._suspend_if_safe()

    def _request_suspension(self, *_: object) -> None:
        self._is_requested = True
        self._suspend_if_safe()

    def _suspend_if_safe(self) -> None:
        if sys.platform != "win32" and self._is_requested and not self._lock_count:
            self._is_requested = False
            signal.signal(signal.SIGTSTP, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTSTP)  # Returns after SIGCONT.
            self.install_handler()


SUSPENSION_GUARD = SuspensionGuard()
