"""Files on the Hugging Face hub, through its own client and cache."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..utils.errors import JComposerError, first_line, printable
from .credentials import redact
from .faults import http_status

__all__ = ["SCHEME", "Repository", "full_name", "is_offline", "visiting"]

SCHEME = "hf://"
_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@\w[\w./-]*)?", re.ASCII)
# Models from before the hub had owners still go by one word.
_OWNERS = {
    r"gpt2(-medium|-large|-xl)?": "openai-community",
    r"bert-(base|large)-(multilingual-)?(un)?cased(-whole-word-masking)?|bert-base-chinese": "google-bert",
    r"distilgpt2|distilroberta-base|distilbert-base-(multilingual-)?(un)?cased": "distilbert",
    r"(xlm-)?roberta-(base|large)": "FacebookAI",
}


def full_name(name: str) -> str | None:
    """`name` as `owner/name[@revision]`, unless nothing on the hub can be called so."""
    name = name.removeprefix(SCHEME)
    for pattern, owner in _OWNERS.items():
        if re.fullmatch(pattern, name.partition("@")[0]):
            name = f"{owner}/{name}"
    return name if _NAME.fullmatch(name) else None


@dataclass
class Repository:
    """Its files all come from the commit of the first, even if the branch moves meanwhile."""

    name: str
    revision: str | None

    def get(self, file: str) -> Path:
        """A local copy of `file`."""
        from huggingface_hub import hf_hub_download

        path = Path(hf_hub_download(self.name, file, revision=self.revision))
        self.revision = path.parents[file.count("/")].name
        return path

    def find(self, file: str) -> Path | None:
        """A local copy of `file`, if there is such a file."""
        from huggingface_hub import errors, try_to_load_from_cache

        is_commit = re.fullmatch(r"[0-9a-f]{40}", self.revision or "")
        known = try_to_load_from_cache(self.name, file, revision=self.revision)
        if is_commit and known is not None:
            return Path(known) if isinstance(known, str) else None  # The cache also remembers what a commit lacks.
        try:
            return self.get(file)
        except errors.EntryNotFoundError as error:
            is_unanswered = isinstance(error, errors.LocalEntryNotFoundError) and http_status(error) != 404
            if is_unanswered and known is None and not is_offline():
                raise  # A hub that is out of reach has not said that the file is missing.
            return None


@contextlib.contextmanager
def visiting(name: str) -> Iterator[Repository]:
    """The repository called `name`. The client's errors come out as one line."""
    repo, _, revision = (full_name(name) or name).partition("@")
    lead = f"Cannot load {name}:" if name.startswith(SCHEME) else f"No file or folder is called {name}, and"
    try:
        import huggingface_hub  # noqa: F401
    except ImportError:
        raise JComposerError(f"{lead} the hub needs its client. Run: pip install 'jcomposer[text]'") from None
    try:
        yield Repository(repo, revision or None)
    except JComposerError:
        raise
    except Exception as error:  # Its HTTP library, and so the base of its errors, differs between releases.
        raise JComposerError(printable(f"{lead} {_explain(error, repo, revision)}")) from None


def is_offline() -> bool:
    from huggingface_hub import constants

    return bool(constants.HF_HUB_OFFLINE)


def _explain(error: Exception, repo: str, revision: str) -> str:
    from huggingface_hub import errors

    status = http_status(error)
    if isinstance(error, errors.GatedRepoError):
        return f"the hub's {repo} is gated. Accept its terms on its page, and set HF_TOKEN."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"the hub's {repo} has no revision {revision or 'main'}."
    if isinstance(error, errors.EntryNotFoundError) and not isinstance(error, errors.LocalEntryNotFoundError):
        return f"the hub's {repo} lacks config.json or a shard of its weights."
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError) or status == 404:
        return "the hub has no such model. Check the spelling, or set HF_TOKEN if it is private."
    if status in (401, 403):
        return f"the hub refuses it (HTTP {status}). Check the spelling, and that HF_TOKEN is valid and may read it."
    if is_offline():
        return "the hub's cache lacks it. Check the spelling, or unset HF_HUB_OFFLINE."
    if status:
        return f"the hub answered HTTP {status}. Try again later."
    cause = first_line(redact(str(error.__cause__ or error)))
    return f"the download from the hub failed: {cause}. Check the spelling, the connection and the disk."
