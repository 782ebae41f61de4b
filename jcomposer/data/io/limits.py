"""Sizes far above real use. Past them a file is refused, before it can fill the memory."""

from ...utils.errors import JComposerError, printable

__all__ = [
    "MOST_BYTES",
    "MOST_CHARACTERS",
    "MOST_CLASSES",
    "MOST_COMPRESSION",
    "MOST_ELONGATION",
    "MOST_MESSAGES",
    "MOST_NAMES",
    "MOST_PIXELS",
    "MOST_ROWS",
    "check_length",
    "check_rows",
    "check_size",
    "check_unpacking",
]

MOST_BYTES = 2**32  # of anything that is held whole
MOST_CLASSES = 2**24
MOST_PIXELS = 2**27  # below the 179 million at which Pillow gives up
MOST_ELONGATION = 1000  # resizing a picture's shorter side multiplies its longer one
MOST_NAMES = 10**6  # that a range such as {000..146} stands for
MOST_CHARACTERS = 2**22  # that are tokenised in one piece, at about 120 bytes of memory each
MOST_MESSAGES = 2**12  # of a chat
MOST_ROWS = 2**22  # of a table that is held whole. GLUE's largest has 392,702
MOST_COMPRESSION = 200  # real text and pictures shrink to a tenth at best
_HARMLESS_BYTES = 2**28  # however well they were compressed


def check_size(size: int, name: object) -> None:
    """Refuses to hold `size` bytes of what errors call `name`."""
    if not 0 <= size <= MOST_BYTES:
        problem = f"{name} is larger than {MOST_BYTES / 2**30:g} GiB, the most that is read in one piece."
        raise JComposerError(printable(f"{problem} If it is not damaged, split it."))


def check_unpacking(size: int, packed: int, name: object) -> None:
    """Refuses to go on, where `packed` bytes have given `size`."""
    if size > max(_HARMLESS_BYTES, MOST_COMPRESSION * packed):
        problem = f"{name} unpacks to more than {MOST_COMPRESSION} times its size."
        raise JComposerError(printable(f"{problem} If it is not damaged, decompress it first."))


def check_length(characters: int, name: object) -> None:
    if characters > MOST_CHARACTERS:
        problem = f"{name} has more than {MOST_CHARACTERS:,} characters, the most that are tokenised in one piece."
        raise JComposerError(printable(f"{problem} Split it."))


def check_rows(count: int, name: object) -> None:
    if count > MOST_ROWS:
        problem = f"{name} has more than {MOST_ROWS:,} rows, the most that are held in memory."
        raise JComposerError(printable(f"{problem} Use a file with fewer rows."))
