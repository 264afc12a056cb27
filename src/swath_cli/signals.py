"""How a serving process is told to stop."""

import asyncio
import signal
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

import uvloop


class Stop:
    """SIGTERM drains, once there can be jobs. Before that, and on Ctrl-C, it stops at once."""

    def __init__(self) -> None:
        self.drain = asyncio.Event()
        self.is_serving = False
        task = asyncio.current_task()
        assert task is not None
        self._task = task
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, self._terminate)
        loop.add_signal_handler(signal.SIGINT, self.now)

    def now(self) -> None:
        if not self._task.cancelling():
            self._task.cancel()

    def _terminate(self) -> None:
        if self.is_serving:
            self.drain.set()
        else:
            self.now()


def run_until_stopped(work: Callable[[Stop], Coroutine[Any, Any, None]]) -> None:
    async def main() -> None:
        await work(Stop())

    with suppress(asyncio.CancelledError):
        uvloop.run(main())
