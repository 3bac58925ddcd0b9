"""Progress on stderr: bars on a terminal, and plain lines elsewhere."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from rich.console import Console

from tensorprep.tasks.core.calls import Tally

if TYPE_CHECKING:
    import rich.progress

_SECONDS_BETWEEN_LINES = 10


class Progress:
    def __init__(
        self, rows_done: Callable[[str], int], calls: dict[str, Tally], console: Console
    ) -> None:
        self._rows_done, self._calls, self._console = rows_done, calls, console
        self._totals: dict[str, int] = {}
        self._earlier: dict[str, int] = {}  # the rows that were done before the clock started
        self._bars: rich.progress.Progress | None = None
        self._started = self._last_line = time.monotonic()

    def expect(self, remaining: dict[str, int]) -> None:
        if not self._totals:
            self._started = self._last_line = time.monotonic()
        for calls in self._calls.values():  # an earlier task's answers are not of this clock's time
            calls.on_record, calls.answered = calls.on_record + calls.answered, 0
        for step, rows in remaining.items():
            if rows:
                self._earlier.setdefault(step, self._rows_done(step))
                self._totals[step] = self._rows_done(step) + rows
        if self._console.is_terminal and self._bars is None:
            import rich.progress

            self._bars = rich.progress.Progress(
                rich.progress.TextColumn("{task.description}", markup=False),
                rich.progress.BarColumn(),
                rich.progress.TextColumn("{task.fields[status]}"),
                console=self._console,
                transient=True,
                redirect_stdout=False,
            )
            self._bars.start()
        elif self._bars is None:
            self._print_lines()

    @property
    def share_done(self) -> float:
        return sum(map(self._done, self._totals)) / max(sum(self._totals.values()), 1)

    @property
    def is_calling(self) -> bool:
        """Whether an external step is at work, whose figures change even while no row is done."""
        return any(tally.in_flight or tally.waits for tally in [*self._calls.values()])

    def lines(self) -> list[str]:
        return [f"{step}: {self._status(step)}" for step in self._totals]

    def show(self) -> None:
        if self._bars:
            bars = {task.description: task.id for task in self._bars.tasks}
            for step, total in self._totals.items():
                bar = bars[step] if step in bars else self._bars.add_task(step, status="")
                self._bars.update(
                    bar, total=total, completed=self._done(step), status=self._status(step)
                )
        elif time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._print_lines()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        if self._bars:
            self._bars.stop()
            self._bars = None

    def _print_lines(self) -> None:
        self._last_line = time.monotonic()
        self._console.print("; ".join(self.lines()), markup=False, soft_wrap=True)

    def _done(self, step: str) -> int:
        calls = self._calls.get(step, Tally())
        return min(max(self._rows_done(step), calls.on_record + calls.answered), self._totals[step])

    def _status(self, step: str) -> str:
        done, total = self._done(step), self._totals[step]
        status = f"{done:,}/{total:,} rows"
        earlier = max(self._earlier[step], self._calls.get(step, Tally()).on_record)
        if earlier < done < total:
            # Steps take turns, so only the rate by the clock says when one will end.
            rate = (done - earlier) / (time.monotonic() - self._started)
            minutes, seconds = divmod(round((total - done) / rate), 60)
            status += f", {rate:,.{int(rate < 10)}f}/s, {minutes}:{seconds:02} left"
        return f"{status} ({self._calls[step]})" if step in self._calls else status
