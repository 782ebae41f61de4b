"""The files that a folder, a glob or a range of numbers stands for, on a disk or in a store."""

import glob
import math
import re
from pathlib import Path

from ...storage import Location, locate
from ...utils.errors import JComposerError, printable
from .files import is_stray, list_folder, reading
from .limits import MOST_NAMES

__all__ = ["expand_ranges", "find_files", "find_remote_files"]

_RANGE = re.compile(r"\{(\d{1,99})\.\.(\d{1,99})\}")


def expand_ranges(pattern: str) -> list[str]:
    """Each name that the ranges in `pattern`, such as `{000..146}`, stand for."""
    if not (match := _RANGE.search(pattern)):
        return [pattern]
    if math.prod(int(last) - int(first) + 1 for first, last in _RANGE.findall(pattern)) > MOST_NAMES:
        raise JComposerError(f"The range {match[0]} stands for more than {MOST_NAMES:,} files. Check its numbers.")
    numbers = range(int(match[1]), int(match[2]) + 1)
    if not numbers:
        raise JComposerError(f"The range {match[0]} is empty. Write the lower number first.")
    patterns = (_RANGE.sub(str(number).zfill(len(match[1])), pattern, count=1) for number in numbers)
    return [name for each in patterns for name in expand_ranges(each)]


def find_files(path: Path) -> list[Path]:
    """The file itself, a folder's files, or those that match a glob."""
    with reading(path):
        if path.is_dir():
            found = [entry for entry in list_folder(path) if not entry.is_dir()]
            problem = f"{path} holds no files. Put some in it, or check the path."
            if below := next((entry for entry in list_folder(path) if _holds_files(entry)), None):
                raise _subfolder_error(path, below.name)
        elif path.exists():
            return [path]
        elif re.search(r"[*?[]", str(path)):
            found, problem = _glob(path), f"No file matches {path}. Check the pattern."
        else:
            found, problem = [], f"{path} does not exist. Check the path."
    if not found:
        raise JComposerError(problem)
    return found


def find_remote_files(url: str) -> list[Location]:
    """As `find_files`."""
    from fsspec.utils import glob_translate

    if (location := locate(url, "files")).exists():
        return [location]
    if url.lower().startswith("http"):
        raise JComposerError(f"{location} does not exist. On the web name each file, or a range such as {{00..15}}.")
    parts = re.match(r"([^*?]*)/([^/]*[*?].*)", url)
    root, pattern = (locate(parts[1], "files"), parts[2]) if parts else (location, "*")
    if re.search(r"[^/]\*\*|\*\*[^/]", pattern):
        raise JComposerError(f"In {location}, ** must stand alone between slashes, as in **/*.txt.")
    names = [name for name in root.files() if not any(map(is_stray, name.split("/")))]
    if not parts and (below := next((name for name in names if "/" in name), None)):
        raise _subfolder_error(location, below.partition("/")[0])
    if found := list(filter(re.compile(glob_translate(_any_suffix_case(pattern))).match, names)):
        return [root / name for name in found]
    raise JComposerError(f"No file matches {location}. Check the URL.")


def _subfolder_error(folder: object, name: str) -> JComposerError:
    """It may hold more of the text, or what was set aside."""
    fix = f"Name {folder}/**/* to read every subfolder too, or {folder}/* to leave them out."
    return JComposerError(printable(f"{folder} has files in the subfolder {name}. {fix}"))


def _any_suffix_case(pattern: str) -> str:
    """A glob by which `*.txt` finds `A.TXT` too."""
    suffix = "".join(re.findall(r"(?:\.\w+)+$", pattern))
    return pattern.removesuffix(suffix) + re.sub("[a-z]", lambda c: f"[{c[0]}{c[0].upper()}]", suffix.lower())


def _holds_files(path: Path) -> bool:
    return path.is_dir() and any(not entry.is_dir() or _holds_files(entry) for entry in list_folder(path))


def _glob(pattern: Path) -> list[Path]:
    # The part that exists is literal, so a folder may be called "books [2024]".
    root = next((parent for parent in pattern.parents if parent.is_dir()), Path())
    # Unlike Path.glob, this gives files for a final `**` on every Python version.
    names = glob.glob(_any_suffix_case(str(pattern.relative_to(root))), root_dir=root, recursive=True)  # noqa: PTH207
    paths = {root / name for name in names if not any(map(is_stray, Path(name).parts))}
    return sorted(path for path in paths if not path.is_dir())
