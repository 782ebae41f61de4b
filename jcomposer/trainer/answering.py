"""What `predict` and `generate` share: rows go through a model a part at a time, and come back with its answers."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from ..data.io.rows import Record, at_place
from ..data.tables.writing import check_out, save_rows, write_rows
from ..storage.progress import showing_progress
from ..utils.errors import JComposerError

__all__ = ["Advance", "Out", "Questions"]

Advance = Callable[[int], Any]  # counts the rows that are done
Out = str | os.PathLike[str] | TextIO | None
Answer = Callable[[list[Any], Advance], Sequence[Mapping[str, Any]]]

_ROWS_AT_ONCE = 2048


@dataclass(frozen=True)
class Questions:
    """Rows that have been read once, so that none is found to be unusable after hours of work.

    Attributes:
        read: From a place and its record to the model's input.
        columns: Those of all the records.
    """

    records: Callable[[], Iterator[Record]]
    read: Callable[[str, Mapping[str, Any]], Any]
    out: Path | TextIO | None
    columns: Sequence[str]
    count: int

    @classmethod
    def checked(cls, records: Callable[[], Iterator[Record]], read: Callable[..., Any], out: Out) -> "Questions":
        target = check_out(out) if isinstance(out, str | os.PathLike) else out
        columns, count = dict[str, None](), 0
        for place, record in records():
            with at_place(place):
                read(place, record)
            columns, count = columns | dict.fromkeys(record), count + 1
        if not count:
            raise JComposerError("The inputs are empty. Name a file that holds some.")
        return cls(records, read, target, list(columns), count)

    def answered(self, answer: Answer, names: Sequence[str], batch_size: int) -> Any:
        """The rows with the columns `names` that `answer` gives, as a list unless they go to `out`."""
        own = {name: self._unused(name) for name in names}
        is_on_screen = not isinstance(self.out, Path | None) and self.out.isatty()
        bar = showing_progress(f"Answering {self.count:,} rows", self.count, in_bytes=False)

        def rows(advance: Advance) -> Iterator[dict[str, Any]]:
            records = self.records()
            while part := list(itertools.islice(records, max(_ROWS_AT_ONCE // batch_size, 1) * batch_size)):
                answers = answer([self.read(*each) for each in part], advance)
                for (_, record), found in zip(part, answers, strict=True):
                    yield record | {own[name]: found[name] for name in names}

        with bar if self.count > batch_size and not is_on_screen else contextlib.nullcontext(bool) as advance:
            if self.out is None:
                return list(rows(advance))
            write: Any = save_rows if isinstance(self.out, Path) else write_rows
            write(self.out, [*self.columns, *own.values()], rows(advance))
        return self.out

    def _unused(self, name: str) -> str:
        """A table's own columns keep their names, such as the `label` that it is to be compared with."""
        return self._unused(f"predicted_{name}") if name.casefold() in map(str.casefold, self.columns) else name
