"""The abort word, by which the watchdog keeps kernels from running once it ends their streams' waits."""

import time
from typing import Any

from ..node.segment import fence

_DELAY = 0.003  # seconds; well above kAbortDelay in kernels/stream_flags.cuh


class Abort:
    def __init__(self, word: Any) -> None:
        """`word` is an array of one."""
        self._word, self._since = word, 0.0

    def set(self) -> bool:
        """Set the word, and say whether every kernel that starts from now on will heed it."""
        self._word[0] = 1
        fence()
        self._since = self._since or time.monotonic()
        return time.monotonic() >= self._since + _DELAY
