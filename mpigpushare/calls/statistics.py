"""What a Group did, for the log: each kind of call's count, bytes and route, and the reason for a slower one."""

import collections

from .. import columns
from ..errors import name_ranks
from ..node.bootstrap import Bootstrap
from ..settings import log


class Statistics:
    """Exists only while the logger takes INFO."""

    def __init__(self, world: Bootstrap) -> None:
        self._whose = f"rank {world.label} on the Group of {name_ranks(world.labels)}"
        self.rows: collections.defaultdict[tuple[str, str, str], list[int]] = collections.defaultdict(lambda: [0, 0])

    def count(self, name: str, route: str, reason: str, nbytes: int) -> None:
        row = self.rows[name, route, reason]
        row[0] += 1
        row[1] += nbytes

    def report(self) -> None:
        """Log one table, the most bytes first."""
        rows = [("call", "count", "bytes", "route", "why not faster")]
        for (name, route, reason), (count, nbytes) in sorted(self.rows.items(), key=lambda row: -row[1][1]):
            rows += [(name, f"{count:,}", f"{nbytes:,}", route, reason)] if count else []
        if len(rows) > 1:
            log.info("calls of %s:\n%s", self._whose, "\n".join(columns.lines(rows, indent="  ")))
        self.rows.clear()
