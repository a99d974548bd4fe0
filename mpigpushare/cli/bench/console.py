"""What a run prints as it goes: a line for each figure, and a progress bar."""

import contextlib
import os
from typing import TextIO

from .cases import format_size
from .results import Row, StepRow

_COLUMNS = "{:<13} {:<14} {:<10} {:<5} {:<12} {:>9} {:>11} {:>9} {:>9} {:>9} {:>5} {:>6}"
HEADING = _COLUMNS.format(
    *("name", "collective", "dtype", "place", "mode", "size"),
    *("time us", "CPU us", "alg GB/s", "bus GB/s", "copy", "wrong"),
)
_STEP_COLUMNS = "{:<13} {:<18} {:>9} {:>11} {:>7} {:>6}"
STEP_HEADING = _STEP_COLUMNS.format("name", "step", "size", "time us", "calls", "wrong")
_BAR_WIDTH = 30
_CLEAR_LINE = "\r\x1b[K"


class Console:
    """Silent where the stream is None, as it is on every rank but the first."""

    def __init__(self, stream: TextIO | None, progress: bool | None) -> None:
        self._stream, self._bar, self._heading = stream, "", ""
        self._has_bar = stream is not None and (_reaches_terminal(stream) if progress is None else progress)

    def say(self, line: str) -> None:
        self._write(f"{_CLEAR_LINE if self._bar else ''}{line}\n{self._bar}")

    def say_under(self, heading: str, line: str) -> None:
        """Print a line of a table, after its heading if the last one belonged to another."""
        if heading != self._heading:
            self._heading = heading
            self.say(heading)
        self.say(line)

    def show_progress(self, done: int, total: int, what: str) -> None:
        if self._has_bar:
            self._bar = f"[{'#' * (_BAR_WIDTH * done // total):{_BAR_WIDTH}}] {done}/{total} {what}"
            self._write(_CLEAR_LINE + self._bar)

    def end_progress(self) -> None:
        self._write(_CLEAR_LINE if self._bar else "")
        self._bar = ""

    def _write(self, text: str) -> None:
        if self._stream:
            print(text, end="", file=self._stream, flush=True)


def format_row(row: Row) -> str:
    return _COLUMNS.format(
        *(row.name, row.collective, row.dtype, "in" if row.in_place else "out", row.mode),
        format_size(row.size),
        f"{row.time_us:.1f}",
        "-" if row.cpu_us is None else f"{row.cpu_us:.1f}",
        f"{row.algorithm_gbps:.2f}",
        f"{row.bus_gbps:.2f}",
        "-" if row.copy_share is None else f"{row.copy_share:.0%}",
        row.wrong,
    )


def format_step(row: StepRow) -> str:
    return _STEP_COLUMNS.format(row.name, row.step, format_size(row.size), f"{row.time_us:.1f}", row.calls, row.wrong)


def _reaches_terminal(stream: TextIO) -> bool:
    if "OMPI_COMM_WORLD_RANK" not in os.environ:
        return stream.isatty()
    # Open MPI gives a rank a terminal wherever its own output goes, so look at the launcher's.
    with contextlib.suppress(OSError):
        return os.readlink(f"/proc/{os.getppid()}/fd/{stream.fileno()}").startswith(("/dev/pts", "/dev/tty"))
    return False
