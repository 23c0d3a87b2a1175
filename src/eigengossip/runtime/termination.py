"""SIGTERM, put off until a job can stop without losing work."""

import os
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

from eigengossip.runtime.introspection import in_runtime

_RETRY_SECONDS = 0.02


class Termination:
    """Notes SIGTERM, once it is told to `listen`.

    Attributes
    ----------
    save
        Given the optimiser, saves a checkpoint where the last was saved or looked for. If the model
        is being ``given_up`` for another, it is saved apart.
    after_save
        Adds a framework's own kind of checkpoint to the last one.
    """

    def __init__(self) -> None:
        self.requested, self._process = False, os.getpid()
        self.save: Callable[..., None] | None = None
        self.after_save: Callable[[], None] | None = None
        self._act: Callable[[bool], bool] = lambda busy: True

    def listen(self, act: Callable[[bool], bool] | None = None) -> None:
        """Take the signal over, unless the program or a framework handles it.

        ``act`` is told whether the signal has interrupted the runtime itself. It is called again
        and again until it returns True.
        """
        if _is_main() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            self._act = act or self._act
            signal.signal(signal.SIGTERM, self._handle)

    def leave(self, optimizer: Any) -> NoReturn:
        """Save, close the optimiser and end the program."""
        try:
            if save := self.save:
                save(optimizer)
            if self.after_save:
                self.after_save()
        finally:
            optimizer.close()
        name = f"{optimizer.peers.kind.title()} {optimizer.peers.rank}"
        unsaved = "" if save else " It saved nothing, as it has been given no folder."
        print(f"{name} has left at round {optimizer.rounds}, on SIGTERM.{unsaved}", file=sys.stderr)
        raise SystemExit(128 + signal.SIGTERM)  # so that no supervisor takes the job for done

    def close(self) -> None:
        """Give the signal back."""
        self._process, self.save, self.after_save = 0, None, None
        if _is_main() and signal.getsignal(signal.SIGTERM) == self._handle:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self._process != os.getpid():  # It has been closed by another thread, or forked.
            self.close()
            signal.raise_signal(signal.SIGTERM)
        self.requested = True
        # The signal may end a DataLoader's workers too, at which PyTorch's handler would raise.
        if sys.platform != "win32":
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        if not self._act(in_runtime(frame)):
            (timer := threading.Timer(_RETRY_SECONDS, self._retry)).daemon = True
            timer.start()

    def _retry(self) -> None:
        if self._process:
            os.kill(self._process, signal.SIGTERM)


def _is_main() -> bool:
    return threading.current_thread() is threading.main_thread()
