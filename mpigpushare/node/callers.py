"""Which of the program's threads call the library, and what they have left open.

GPU work may be queued *ahead* of the peers' work that it waits for only while nothing else in this process can need
the GPU. Streams share hardware queues, so that other work could come to lie behind the wait, and a peer may need it.
"""

import threading
import weakref

from . import waiting


class _Token:
    """It lives as long as its thread."""


class _Thread(threading.local):
    token: _Token | None = None


thread = _Thread()
#: Has a member for each living thread of the program's that has made a call.
threads: set["weakref.ref[_Token]"] = set()
#: The workers that have requests under way, and the threads of ours that are in a call.
unfinished: set[object] = set()
#: The calls that have proposed to wait ahead, until their work is queued.
ahead: set[object] = set()


def note_thread() -> None:
    if not waiting.thread.is_background:
        thread.token = token = _Token()
        threads.add(weakref.ref(token, threads.discard))


def may_wait_ahead() -> bool:
    return not unfinished and len(threads) <= 1
