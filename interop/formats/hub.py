"""Models on the Hugging Face hub, through its own client and cache."""

import os
import re
from pathlib import Path
from typing import Any

from jcomposer.checkpoint.archives import is_archive
from jcomposer.core.errors import JComposerError, printable
from jcomposer.core.validation import expand_path
from jcomposer.storage import redact

from .index import WEIGHTS, read_index
from .sources import SUFFIXES
from .spans import refusal

__all__ = ["fetch", "is_hub_name"]

_SCHEME = "hf://"
_NAME = re.compile(r"(?:hf://)?(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>\w[\w./-]*))?", re.ASCII)


def is_hub_name(name: str) -> bool:
    """Whether `name` is `owner/name[@revision]`, and no path here. One that ends like a file needs `hf://` first."""
    if not _NAME.fullmatch(name):
        return False
    return name.startswith(_SCHEME) or not (os.path.lexists(name) or name.endswith(SUFFIXES) or is_archive(name))


def fetch(name_or_folder: str | os.PathLike[str]) -> Path:
    """A local folder with the model's `config.json`, any `preprocessor_config.json`, and its weights."""
    name = os.fspath(name_or_folder)
    if isinstance(name_or_folder, str) and is_hub_name(name):
        return _download(name)
    if name.startswith(_SCHEME):
        raise refusal(name, f"is not a model's name. Write it as {_SCHEME}owner/name, or with @revision after it.")
    folder = expand_path(name, "model")
    if not folder.is_dir():
        problem = "is a file" if folder.exists() else "does not exist"
        raise refusal(folder, f"{problem}. Name a model's folder, or a model on the hub as owner/name.")
    if not (folder / "config.json").is_file():
        raise refusal(folder, "has no config.json, which says what model the weights are for.")
    return folder


def _download(name: str) -> Path:
    repo, _, revision = name.removeprefix(_SCHEME).partition("@")
    lead = f"Cannot load {name}:" if name.startswith(_SCHEME) else f"No file or folder is called {name}, and"
    try:
        import huggingface_hub
    except ImportError:
        raise JComposerError(f"{lead} the hub needs its client. Run: pip install 'jcomposer[text]'") from None
    try:
        folder = Path(huggingface_hub.hf_hub_download(repo, "config.json", revision=revision or None)).parent
        commit = folder.name  # The rest comes from the same one, even if the branch moves meanwhile.
        _download_if_there(repo, commit, "preprocessor_config.json")
        weights = next((file for file in WEIGHTS if _download_if_there(repo, commit, file)), None)
        if weights and weights.endswith(".json"):
            for shard in sorted(set(read_index((folder / weights).read_bytes(), folder / weights).values())):
                huggingface_hub.hf_hub_download(repo, shard, revision=commit)
    except JComposerError:
        raise
    except Exception as error:  # Its HTTP library, and so the base of its errors, differs between releases.
        raise JComposerError(printable(f"{lead} {_explain(error, repo, revision)}")) from None
    if not weights:
        lack = "its weights are not in the cache. Unset HF_HUB_OFFLINE."
        raise refusal(name, f"is on the hub, but {lack if _is_offline() else f'has no {WEIGHTS[0]} or {WEIGHTS[2]}.'}")
    return folder


def _download_if_there(repo: str, commit: str, file: str) -> bool:
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    if (known := try_to_load_from_cache(repo, file, revision=commit)) is not None:
        return isinstance(known, str)  # The cache also remembers what a commit lacks.
    try:
        hf_hub_download(repo, file, revision=commit)
    except errors.EntryNotFoundError as error:
        if isinstance(error, errors.LocalEntryNotFoundError) and not _is_offline() and _status(error) != 404:
            raise  # A hub that is out of reach has not said that the file is missing.
        return False
    return True


def _is_offline() -> bool:
    from huggingface_hub import constants

    return bool(constants.HF_HUB_OFFLINE)


def _status(error: Any) -> int | None:
    """The client reports some refusals as a miss in its cache, with the answer as the cause."""
    responses = (getattr(link, "response", None) for link in (error, error.__cause__))
    return next((response.status_code for response in responses if response is not None), None)


def _explain(error: Exception, repo: str, revision: str) -> str:
    from huggingface_hub import errors

    status = _status(error)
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
    if _is_offline():
        return "the hub's cache lacks it. Check the spelling, or unset HF_HUB_OFFLINE."
    if status:
        return f"the hub answered HTTP {status}. Try again later."
    cause = redact(str(error.__cause__ or error)).partition("\n")[0][:150].rstrip(".")
    return f"the download from the hub failed: {cause}. Check the spelling, the connection and the disk."
