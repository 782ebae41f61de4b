"""Reads GLUE's TSV files, in which every line is one example. The originals have no quoting."""

import contextlib
import csv
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...utils.errors import JComposerError, printable
from ..io.files import File
from ..io.header import find_header
from ..io.limits import check_length, check_rows
from ..io.search import Search
from ..io.text import decode_text

__all__ = ["GLUE_TASKS", "Table", "read_glue"]


class GlueTask(NamedTuple):
    folder: str
    texts: tuple[str, ...]
    label: str
    classes: tuple[str, ...] = ("0", "1")  # none where the label is a score
    unnamed: tuple[str, ...] = ()  # the columns of a file that has no header


_FIELD = re.compile(r'[^"]*|"(?:[^"]|"")*"')
_PAIR = ("sentence1", "sentence2")
_ENTAILED = ("entailment", "not_entailment")
GLUE_TASKS = {
    "cola": GlueTask("CoLA", ("sentence",), "label", unnamed=("source", "label", "mark", "sentence")),
    "sst2": GlueTask("SST-2", ("sentence",), "label"),
    "mrpc": GlueTask("MRPC", ("#1 String", "#2 String"), "Quality"),
    "qqp": GlueTask("QQP", ("question1", "question2"), "is_duplicate"),
    "stsb": GlueTask("STS-B", _PAIR, "score", ()),
    "mnli": GlueTask("MNLI", _PAIR, "gold_label", ("entailment", "neutral", "contradiction")),
    "qnli": GlueTask("QNLI", ("question", "sentence"), "label", _ENTAILED),
    "rte": GlueTask("RTE", _PAIR, "label", _ENTAILED),
}


class Table(NamedTuple):
    """One or two columns of texts, and their labels unless they are a test split's, with where each row is."""

    texts: list[list[str]]
    labels: np.ndarray | None
    path: Path
    lines: list[int]


def read_glue(datadir: Path, name: str, split: str, limit: int | None = None) -> Table:
    """The first `limit` examples of a task's `<split>.tsv`."""
    task = GLUE_TASKS[name]
    path, content = _find(datadir, task, f"{split}.tsv")
    check_rows(max(content.count(b"\n"), content.count(b"\r")), path)
    rows = _rows(decode_text(content, str(path)).split("\n"), str(path), task)
    header = list(map(_tidy, rows[0][1])) if rows else []
    if task.unnamed and task.texts[0] not in header:
        header = list(task.unnamed)
    else:
        del rows[:1]
    if not (rows := rows[:limit]):
        raise JComposerError(f"{path} holds no examples. Copy or download it again.")

    is_labelled = not split.startswith("test") or _tidy(task.label) in header
    wanted = [*task.texts, task.label] if is_labelled else task.texts
    if missing := [column for column in wanted if _tidy(column) not in header]:
        raise JComposerError(
            f"{path} has no column {missing[0]!r} in its first line. Is it {task.folder}'s file, with its header?"
        )
    places = [header.index(_tidy(column)) for column in wanted]
    texts: list[list[str]] = [[] for _ in task.texts]
    labels = []
    for number, fields in rows:
        if any(header[len(fields) :]) or any(fields[len(header) :]):
            raise JComposerError(
                f"{path}, line {number}: found {len(fields)} columns, and {task.folder} has {len(header)} here. "
                "Look for a lost or a stray tab or line break."
            )
        check_length(sum(map(len, fields)), f"{path}, line {number},")
        for column, place in zip(texts, places, strict=False):
            column.append(fields[place])
        if not any(column[-1].strip() for column in texts):
            raise JComposerError(f"{path}, line {number}: found no text. Delete the line.")
        if is_labelled:
            labels.append(_label(fields[places[-1]], task, f"{path}, line {number}"))
    targets = np.array(labels, np.int32 if task.classes else np.float32) if is_labelled else None
    return Table(texts, targets, path, [number for number, _ in rows])


def _rows(lines: list[str], name: str, task: GlueTask) -> list[tuple[int, list[str]]]:
    """The fields of each line from the header on, after its number."""
    if not (header := find_header(lines, name, "\t", lambda names: _tidy(task.texts[0]) in map(_tidy, names))):
        return []
    start, separator = header
    rows = [(number, line) for number, line in enumerate(lines[start - 1 :], start) if line.strip(f" {separator}")]
    if separator == "\t" and not _is_quoted([line for _, line in rows]):
        return [(number, line.split("\t")) for number, line in rows]

    def fields(number: int, line: str) -> list[str]:
        try:
            return next(csv.reader([line], delimiter=separator, strict=True))
        except csv.Error as error:
            raise JComposerError(
                printable(f"{name}, line {number}: cannot be split at {separator!r} ({error}).")
            ) from None

    return [(number, fields(number, line)) for number, line in rows]


def _is_quoted(lines: list[str]) -> bool:
    """Whether a spreadsheet or pandas has saved them: quotes stand only around fields, and not just around speech."""
    quoting = [line.split("\t") for line in lines if '"' in line]
    if not quoting or not all(_FIELD.fullmatch(field) for fields in quoting for field in fields):
        return False
    if any(any('""' in f for f in fields) or all(f.startswith('"') for f in fields if f) for fields in quoting):
        return True
    # Excel quotes each cell that has a comma, and no other.
    return all(field.startswith('"') == ("," in field) for line in lines for field in line.split("\t"))


def _find(datadir: Path, task: GlueTask, name: str) -> File:
    own = task.folder.replace("-", "[-_]?")
    named = re.compile(rf"(glue([-_]?data)?|{own})(v2|-clean)?(\.|$)", re.IGNORECASE)
    if not (files := Search([([name], [])], named).read(datadir)):
        problem = f"holds no {task.folder}/{name}" if datadir.exists() else "does not exist"
        raise JComposerError(f"{datadir} {problem}. Point datadir at GLUE's folder, or at the task's folder or zip.")
    return files[0]


def _label(text: str, task: GlueTask, where: str) -> float:
    if _tidy(text) in task.classes:
        return task.classes.index(_tidy(text))
    with contextlib.suppress(ValueError):
        number = float(text)
        if (number.is_integer() and f"{number:g}" in task.classes) if task.classes else 0 <= number <= 5:
            return number
    expected = " or ".join(task.classes) or "a number from 0 to 5, such as 3.8"
    raise JComposerError(f"{where}: {task.label} is {text!r:.40}. {task.folder} has {expected}.")


def _tidy(name: str) -> str:
    return name.strip().lower()
