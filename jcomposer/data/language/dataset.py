"""The `lm` data set and its settings."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

from ...utils.errors import ConfigError, at, require, warn
from ...utils.validation import validate_arguments
from ..dataset import Dataset
from ..io.bounded_cache import parse_limit
from ..io.cache import Cache
from ..mds.order import SHUFFLED_SHARDS
from ..pipeline.loader import Loader
from ..pipeline.source import Source
from .columns import check_columns
from .corpus import Corpus
from .documents import Encoder
from .inputs import Input, check_files, is_split, open_input
from .masking import Masking
from .mixture import Mixture
from .packing import Packing
from .shards import Shards
from .source import TokenSource
from .stored import TokenType
from .streamed import Streamed, samples_of
from .token_files import TokenFiles
from .tokenizer import Tokenizer, load_tokenizer
from .tokenizer_files import absolute_name

__all__ = ["LM"]

_SEQ_LEN = 1024


@dataclass(frozen=True)
class _Part:
    """One source of a mix."""

    files: Any = None
    weight: float = 1.0
    columns: Mapping[str, str] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "files", check_files(self.files))
        require(0 < self.weight < math.inf, "weight", "must be above 0.")
        check_columns(self.columns)


@dataclass(frozen=True, eq=False)
class LM(Dataset):
    """Text, prompts with responses, or chats, as rows of `seq_len` tokens.

    Attributes:
        files: Files, folders, globs and URLs, MDS folders, or a Hugging Face data set.
        tokenizer: By default the model's, or else `bytes`.
        seq_len: With None, rows of ids stay as they were stored.
        val_fraction: The share at the end of the text that is the held-out split. It is 0.1 if only
            `split` is given; with neither, the files are used whole. A saved `DatasetDict` has its own splits.
        columns: A table's own names for `text`, `messages`, `input_ids`, or `prompt` and `response`.
        mix: In place of `files`, several sources, each with its `files`, its `weight` and any `columns`.
        pack: Whether a row may hold several documents.
        buckets: The most lengths that training batches of padded rows are cut to. Each is one compile.
        group_by_length: Whether shuffled training batches hold rows of one bucket.
        mlm_probability: The share of tokens to hide. It is 0.15 for a masked language model.
        subsample_ratio: The share of the rows to use, from the first on.
        num_tokens: The same, as the tokens that they have room for. 0 takes all.
        cache_dir: For the tokens, and for copies of remote files.
        token_dtype: Of ids that are bare bytes, in a `.bin` file or an MDS column. By default their values tell it.
        cache_limit: The most that copies of MDS shards may take, such as `50GB`. By default, half of the free space.
        shuffled_shards: How many MDS shards of ids are shuffled together, and so are in use at a time.
    """

    files: Any = None
    tokenizer: str | Path | None = None
    seq_len: int | None = _SEQ_LEN
    _: KW_ONLY
    val_fraction: float | None = None
    columns: Mapping[str, str] | None = None
    mix: Sequence[Mapping[str, Any]] | None = None
    pack: bool = True
    buckets: int = 1
    group_by_length: bool = False
    mlm_probability: float | None = None
    subsample_ratio: float = 1.0
    num_tokens: int = 0
    cache_dir: Path | str | None = None
    token_dtype: TokenType | None = None
    cache_limit: int | str | None = None
    shuffled_shards: int = SHUFFLED_SHARDS

    def __post_init__(self) -> None:
        require(self.files is not None or self.mix, "files", "is required, unless there is a mix.")
        require(
            self.files is None or not self.mix, "files", "cannot be set together with mix. Move the files into the mix."
        )
        require(self.seq_len is None or self.seq_len >= 2, "seq_len", "must be 2 or more.")
        for key in ("val_fraction", "mlm_probability"):
            require(getattr(self, key) is None or 0 < getattr(self, key) < 1, key, "must lie between 0 and 1.")
        require(0 < self.subsample_ratio <= 1, "subsample_ratio", "must be above 0, and 1 at most.")
        require(self.buckets >= 1, "buckets", "must be 1 or more.")
        require(self.buckets > 1 or not self.group_by_length, "group_by_length", "needs buckets, such as 4.")
        require(self.num_tokens >= 0, "num_tokens", "must be 0 or more.")
        require(self.shuffled_shards >= 1, "shuffled_shards", "must be 1 or more.")
        parse_limit(self.cache_limit)
        check_columns(self.columns)
        parts = self._parts()
        settled = {
            "files": None if self.mix else parts[0].files,
            "mix": [dict(vars(part)) for part in parts] if self.mix else None,
            "tokenizer": None if self.tokenizer is None else absolute_name(self.tokenizer),
        }
        for key, value in settled.items():
            object.__setattr__(self, key, value)
        self._expand_paths("cache_dir")
        super().__post_init__()

    def for_model(self, tokenizer: str | None, masked: bool) -> "LM":
        if self.mlm_probability and not masked:
            warn("mlm_probability is set, but the task is not masked_language_modeling, so it may misread the labels.")
        return dataclasses.replace(
            self,
            tokenizer=self.tokenizer or tokenizer or (None if self._is_tokenised() else "bytes"),
            mlm_probability=self.mlm_probability or (0.15 if masked else None),
        )

    def loader(self, batch_size: int, seed: int, *, training: bool) -> Loader:
        loader = super().loader(batch_size, seed, training=training)
        cut = dataclasses.replace(loader, most_buckets=self.buckets, group_by_length=self.group_by_length)
        return cut if training else loader

    def read(self, train: bool) -> Source:
        return self._source(train, seed=0 if train else None)

    def source(self, seed: int, *, training: bool) -> Source:
        return self._source(self.takes_train_split(training), seed if training else None)

    def _source(self, train: bool, seed: int | None) -> Source:
        """Without a seed it is for evaluation, which takes every token once."""
        tokenizer, parts, cache = self._tokenizer(), self._parts(), Cache(self.cache_dir)
        masking, frame = None, (list[int](), list[int]())
        if self.mlm_probability:
            require(tokenizer, "tokenizer", "is needed to mask these ids. Name the tokenizer that made them.")
            assert tokenizer
            masking, frame = Masking.of(tokenizer, self.mlm_probability), tokenizer.frame

        corpora = []
        for part in parts:
            encoder = Encoder(tokenizer, part.columns, bare=bool(masking))
            splits, held_out = self._splits(part, train)
            corpus = self._corpus(self._open(part, splits), encoder)
            if masking and corpus.has_responses:
                problem = f"a masked language model needs text, but there are responses in {corpus.name}."
                raise ConfigError(f"{problem} Pick one column, as in columns: {{text: response}}.", ("files",))
            corpora.append((corpus, corpus.split(held_out, train)))

        framing = sum(map(len, frame))
        packing = Packing(self.seq_len or _SEQ_LEN, self.pack, framing)
        if self.seq_len is None and self._is_tokenised():
            longest = max(corpus.width for corpus, _ in corpora)
            require(all(corpus.width for corpus, _ in corpora), "seq_len", "is needed, since the ids are not in rows.")
            packing = Packing(longest + framing, False, framing)
        rows = [packing.rows(corpus, split, cache, keep_tail=seed is None) for corpus, split in corpora]

        sizes = list(map(len, rows))
        mixture = Mixture(sizes, sizes) if seed is None else Mixture.weighted(sizes, [part.weight for part in parts])
        shares = (round(self.subsample_ratio * len(mixture)), (self.num_tokens or math.inf) / packing.seq_len)
        size = int(min(max(min(shares), 1), len(mixture), self.limit or math.inf))
        return TokenSource(
            data=None,
            size=size,
            facts={"vocab_size": tokenizer.vocab_size} if tokenizer else {},
            origin=", ".join(part.corpus.name for part in rows),
            parts=rows,
            mixture=Streamed.of(mixture, size, rows) if any(map(samples_of, rows)) else mixture,
            seq_len=packing.seq_len,
            tokenizer=tokenizer,
            frame=frame,
            masking=masking,
            seed=seed,
            limit=self.limit if self.subsample_ratio == 1 and not self.num_tokens else size,
            is_training_split=train,
        )

    def _open(self, part: _Part, splits: Sequence[str]) -> Input:
        limit = parse_limit(self.cache_limit)
        return open_input(part.files, Cache(self.cache_dir), splits, self.token_dtype, limit, self.shuffled_shards)

    def _corpus(self, input: Input, encoder: Encoder) -> Corpus:
        """Ids are read where they lie, unless their rows must be framed or padded one by one."""
        ids = input.stored(encoder.columns) if isinstance(input, Shards | TokenFiles) else None
        is_running = (self.pack if self.seq_len else not self.mix) and not encoder.bare
        if ids and (is_running or not ids.width):
            return Corpus.in_place(ids.made_by(encoder.named))
        return Corpus.of(input, encoder, Cache(self.cache_dir))

    def _parts(self) -> list[_Part]:
        parts = []
        for index, entry in enumerate(self.mix or ()):
            with at("mix", index):
                parts.append(_Part(**dict[str, Any](columns=self.columns) | validate_arguments(_Part, entry)))
        return parts or [_Part(self.files, columns=self.columns)]

    def _splits(self, part: _Part, train: bool) -> tuple[Sequence[str], float | None]:
        """The saved splits that will do, best first, and the share at the end of what is read that is held out."""
        if not is_split(part.files):
            return (), self.val_fraction or (0.1 if self.split else None)
        if train or (self.val_fraction and self.split != "test"):
            return ("train",), self.val_fraction
        return ("test", "val") if self.split == "test" else ("val", "test"), None

    def _tokenizer(self) -> Tokenizer | None:
        """None where the ids are given, and nobody has said what made them."""
        return None if self.tokenizer is None and self._is_tokenised() else load_tokenizer(self.tokenizer or "bytes")

    def _is_tokenised(self) -> bool:
        splits = ("train", "val", "test") if self.takes_train_split(True) else ("val", "test", "train")
        kinds = {
            Encoder(None, part.columns, bare=False).is_tokenised(self._open(part, splits)) for part in self._parts()
        }
        require(len(kinds) == 1, "tokenizer", "is needed to mix text with ids. Name the tokenizer of the ids.")
        return kinds.pop()
