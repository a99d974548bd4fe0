"""Values of flags that several commands take."""

import argparse
import contextlib

from ..node.membership import is_timeout


def seconds(text: str) -> float:
    """Parse a timeout."""
    with contextlib.suppress(ValueError):
        if is_timeout(float(text)):
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")
