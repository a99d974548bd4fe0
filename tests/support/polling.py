"""Waiting for what another thread or process does by itself."""

import time


def eventually(condition):
    """Say whether a condition comes true within 20 seconds."""
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()
