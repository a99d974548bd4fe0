"""What a Group did, for the log: each kind of call's count, bytes and route, and the reason for a slower one."""

import collections

from ..cuda.steps import Step
from ..errors import name_ranks
from ..node.bootstrap import Bootstrap
from ..settings import log
from .call import Call


class Statistics:
    """Exists only while the logger takes INFO. It counts from within a call's program, so without it nothing runs."""

    def __init__(self, world: Bootstrap) -> None:
        self._whose = f"rank {world.label} on the Group of {name_ranks(world.labels)}"
        self.rows: collections.defaultdict[tuple[str, str, str], list[int]] = collections.defaultdict(lambda: [0, 0])

    def counting(self, call: Call, name: str, route: str, fallback: str | None, program: Step) -> Step:
        """Return a program that also counts itself, and this rank's bytes of x, or else of out."""
        views = [item.views[0] or item.views[1] for item in call.items]
        nbytes = sum(view.nbytes for view in views if view)
        is_slower = "staged" in route or call.first
        reason = fallback or (
            (call.reason or "another rank's array is not mapped; its table says why") if is_slower else ""
        )
        row = self.rows[name, route, reason]

        def run(stream: int) -> None:
            program(stream)
            row[0] += 1
            row[1] += nbytes

        return run

    def count(self, name: str, route: str, reason: str, nbytes: int) -> None:
        row = self.rows[name, route, reason]
        row[0] += 1
        row[1] += nbytes

    def report(self) -> None:
        """Log one table, the most bytes first."""
        rows = [("call", "count", "bytes", "route", "why not faster")]
        for (name, route, reason), (count, nbytes) in sorted(self.rows.items(), key=lambda row: -row[1][1]):
            rows += [(name, f"{count:,}", f"{nbytes:,}", route, reason)] * bool(count)
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        if len(rows) > 1:
            table = "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
            log.info("calls of %s:\n%s", self._whose, table)
        self.rows.clear()
