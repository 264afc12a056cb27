"""A progress bar, for a terminal and for more than one step."""

import sys
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from rich.progress import Progress


class ProgressBar:
    def __init__(self, unit: str) -> None:
        self._unit = unit
        self._bar: Progress | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()

    def update(self, done: int, total: int) -> None:
        if total > 1 and sys.stderr.isatty():
            self._bar = self._bar or self._start(total)
            self._bar.update(self._bar.task_ids[0], completed=done, total=total)

    def _start(self, total: int) -> "Progress":
        from rich import progress
        from rich.console import Console

        bar = progress.Progress(
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            self._unit,
            progress.TimeRemainingColumn(),
            console=Console(stderr=True),
            transient=True,
            refresh_per_second=4,
            redirect_stdout=sys.stdout.isatty(),
        )
        bar.add_task("", total=total)
        bar.start()
        return bar
