"""Which jobs a gateway takes, and in what order they run."""

import asyncio
import heapq
import itertools
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass

from swath import metrics
from swath.config import Limits
from swath.errors import ExhaustedError


@dataclass(eq=False)
class Place:
    held_bytes: int = 0


class Admission:
    """A job gets a place before its request is read, then room for its bytes, and then a turn."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._places = 0
        self._held_bytes = 0
        self._running = 0
        self._waiting: list[tuple[int, int, asyncio.Future[None]]] = []
        self._arrivals = itertools.count()
        self._jobs = metrics.JOBS.labels("gateway")

    @contextmanager
    def place(self) -> Iterator[Place]:
        if self._places >= self._limits.jobs + self._limits.waiting_jobs:
            raise ExhaustedError(
                f"{self._places} jobs are running or waiting (limits.jobs, limits.waiting_jobs); "
                "try again later"
            )
        place = Place()
        self._places += 1
        try:
            yield place
        finally:
            self._places -= 1
            self._held_bytes -= place.held_bytes

    def hold(self, place: Place, size_bytes: int) -> None:
        """A request that is alone always fits, so that none is refused for ever."""
        others = self._held_bytes - place.held_bytes
        if others and self._held_bytes + size_bytes > self._limits.request_bytes:
            raise ExhaustedError(
                f"other requests hold {others} bytes (limits.request_bytes); try again later"
            )
        place.held_bytes += size_bytes
        self._held_bytes += size_bytes

    @asynccontextmanager
    async def turn(self, priority: int) -> AsyncIterator[None]:
        granted = asyncio.get_running_loop().create_future()
        entry = (priority, next(self._arrivals), granted)
        heapq.heappush(self._waiting, entry)
        self._grant()
        try:
            with metrics.WAITING_JOBS.track_inprogress():
                await asyncio.shield(granted)
            with self._jobs.track_inprogress():
                yield
        finally:
            if granted.done():
                self._running -= 1
                self._grant()
            else:
                self._waiting.remove(entry)
                heapq.heapify(self._waiting)

    def _grant(self) -> None:
        while self._waiting and self._running < self._limits.jobs:
            self._running += 1
            heapq.heappop(self._waiting)[2].set_result(None)
