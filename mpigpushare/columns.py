"""Tables as plain text."""

from collections.abc import Sequence


def lines(rows: Sequence[Sequence[str]], alignments: str = "", indent: str = "") -> list[str]:
    """Return a line for each row. `alignments` has "<" or ">" for the first columns; the others are set left."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    alignments = alignments.ljust(len(widths), "<")
    return [indent + "  ".join(map("{:{}{}}".format, row, alignments, widths)).rstrip() for row in rows]
