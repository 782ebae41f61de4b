"""A finished run's answers to raw texts and images."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..checkpoint import Checkpoint, Manifest, open_checkpoint
from ..checkpoint.finding import Source
from ..config.kinds import name_of
from ..core.step.evaluation import Evaluation
from ..core.task.batch import Batch
from ..core.task.task import Task
from ..data.conventions import PREPROCESSING, has_other_tokenizer
from ..data.io.files import read_file
from ..data.language.glue_files import GLUE_TASKS
from ..data.language.token_rows import Ragged, encode_texts
from ..data.language.tokenizer import load_tokenizer
from ..data.tables.inputs import Inputs, listed
from ..data.tables.words import encode_words
from ..data.vision.decoding import Picture
from ..data.vision.image_dataset import ImageDataset
from ..data.vision.image_source import available_workers, crop_all
from ..data.vision.images import ImagePipeline
from ..interop.export_source import saved_export_source
from ..interop.families.labels import class_names
from ..models import TASKS
from ..models.language import context_length
from ..utils.components import as_list
from ..utils.errors import JComposerError, printable, require, warn
from ..utils.validation import PYTHON_OBJECT, written_arguments
from .answering import Advance, Out, Questions
from .inference import EvalModel
from .process import use_compile_cache
from .results import Result

__all__ = ["predict"]

_SHORTEST = 32  # padded length. The others are its doubles, since each is one compile
_MOST_TOKENS = 512  # where the run's data set names no limit
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def predict(
    source: Source | Result,
    inputs: Any,
    out: Out = None,
    *,
    columns: str | Sequence[str] | None = None,
    all_classes: bool = False,
    batch_size: int = 32,
    model: Any = None,
    allow_imports: bool = False,
) -> Any:
    """A dict for each input, with its own columns and the model's answer. Given `out`, it returns that instead.

    Args:
        source: A run, its folder or a checkpoint.
        inputs: Tables, text files, images, folders, texts, or rows as dicts or a data frame.
        out: A .csv, .tsv or .jsonl file to write the rows to, or a stream for CSV.
        columns: Those that the model is to read, where they differ from training's.
        all_classes: Whether to add each class's probability.
        model: Your own model, as for `load_model`.
        allow_imports: Whether to import the `module:attribute` names in the checkpoint.
    """
    require(batch_size >= 1, "batch_size", "must be 1 or more.")
    checkpoint = open_checkpoint(source.run_dir if isinstance(source, Result) else source)
    kind, reader = _kind_of_answer(checkpoint.manifest), _inputs_of(checkpoint.manifest, columns)
    require(not all_classes or kind in ("class", "list"), "all_classes", "is for runs that classify whole inputs.")
    questions = Questions.checked(functools.partial(reader.records, listed(inputs)), reader.read, out)
    if checkpoint.manifest.config["compile_cache"]:
        use_compile_cache()
    options = {"allow_imports": allow_imports, "precision": checkpoint.manifest.precision}
    loaded = EvalModel.from_checkpoint(checkpoint, model, None, _task(checkpoint.manifest), **options)
    runner = _RUNNERS[reader.kind](checkpoint, loaded, min(batch_size, questions.count))
    answers = _Answers(kind, checkpoint.manifest, loaded.abstract.job.outputs.shape[-1], all_classes)

    def answer(rows: list[Any], advance: Advance) -> list[dict[str, Any]]:
        return list(map(answers, runner(rows, advance)))

    answered = questions.answered(answer, answers.columns, batch_size)
    if runner.cut:
        warn(f"{runner.cut:,} of {questions.count:,} inputs reach max_seq_length, and lose what lies beyond.")
    return answered


def _inputs_of(manifest: Manifest, columns: str | Sequence[str] | None) -> Inputs:
    """What the run's model read, under the names that its training data had, or else under these `columns`."""
    dataset, sample = manifest.config["train_dataset"], manifest.sample_shapes()
    settings, entries = written_arguments(dataset), sample if isinstance(sample, Mapping) else ()
    settings = {**settings, **named} if isinstance(named := settings.get("columns"), Mapping) else settings
    if "image" in entries and "mean" in manifest.conventions and sample["image"].ndim == 4:
        own = Inputs("image", [settings.get("image") or "image"])
    elif "input_ids" not in entries or not manifest.tokenizer:
        problem = "The run was trained on arrays, so it knows no way from a file to its model's input."
        raise JComposerError(f"{problem} Call the model of jcomposer.load_model(run) on such arrays.")
    elif name_of(dataset) == "glue":
        own = Inputs("text", GLUE_TASKS[settings["task"]].texts)
    elif name_of(manifest.config["task"]) == "token_classification":
        own = Inputs("words", [settings.get("words") or "words"])
    else:
        own = Inputs("text", as_list(settings.get("text") or "text"))
    require(len(as_list(columns or own.names)) == len(own.names), "columns", f"must name {len(own.names)}.")
    return own._replace(names=as_list(columns or own.names))


def _kind_of_answer(manifest: Manifest) -> str:
    sample, task = manifest.sample_shapes(), name_of(manifest.config["task"])
    kinds = {"contrastive": "vector", "multi_label": "list", "token_classification": "tags", "regression": "number"}
    if task in kinds:
        return kinds[task]
    labels = next(
        (sample[name] for name in ("labels", "label") if isinstance(sample, Mapping) and name in sample), None
    )
    if isinstance(sample, Mapping) and "input_ids" in sample and (labels is None or labels.ndim == 2):
        raise JComposerError(
            "The run's model predicts tokens, and no labels. To have it write, use jcomposer generate."
        )
    if labels is not None and labels.ndim > 1:
        raise JComposerError(
            "The run's outputs are not one label an input. Call the model of jcomposer.load_model(run)."
        )
    return "number" if labels is not None and labels.dtype.kind == "f" else "class"


def _task(manifest: Manifest) -> Task | None:
    """Without the functions that a checkpoint cannot hold. Only `predict` among them bears on the outputs."""
    settings = written_arguments(spec := manifest.config["task"])
    if settings.get("predict"):
        raise JComposerError("The run's task calls the model in a way of its own. Use Trainer.predict.")
    plain = {key: x for key, x in settings.items() if PYTHON_OBJECT not in str(x) and key not in ("loss", "criterion")}
    return TASKS.build({name: plain}, Task) if TASKS.built_in(name := name_of(spec)) else None


class _Runner:
    """The model on batches of one size. It counts the inputs that were `cut`."""

    cut = 0

    def __init__(self, loaded: EvalModel, batch_size: int, prepare: Any = None) -> None:
        self._evaluation = Evaluation(dataclasses.replace(loaded.abstract, prepare=prepare), "predict", {})
        self._variables, self._size = loaded.variables, batch_size

    def __call__(self, rows: list[Any], advance: Advance) -> list[Any]:
        raise NotImplementedError

    def _outputs(self, order: np.ndarray, take: Any, advance: Advance) -> list[np.ndarray]:
        """By row, for batches that are taken in this `order`. The last repeats rows, so that it needs no compile."""
        groups = np.split(order, range(self._size, len(order), self._size))

        def batches() -> Iterator[Batch]:
            for rows in groups:
                yield jax.tree.map(lambda x: x[np.arange(self._size) % len(x)], take(rows))

        outputs, seed = dict[int, np.ndarray](), jnp.uint32(0)
        for rows, found in zip(groups, self._evaluation.predict(self._variables, seed, batches()), strict=True):
            outputs |= zip(rows.tolist(), found, strict=False)
            advance(len(rows))
        return [outputs[row] for row in range(len(order))]


class _OnImages(_Runner):
    def __init__(self, checkpoint: Checkpoint, loaded: EvalModel, batch_size: int) -> None:
        served, manifest = saved_export_source(checkpoint).served, checkpoint.manifest
        super().__init__(loaded, batch_size, ImagePipeline(255, tuple(served["mean"]), tuple(served["std"])))
        crop = {key: served[key] for key in PREPROCESSING if key in served and key not in ("mean", "std")}
        self._cropping = ImageDataset(**crop).cropping(training=False)
        self._is_grey = manifest.sample_shapes()["image"].shape[-1] == 1
        self._upright = written_arguments(manifest.config["train_dataset"]).get("exif_orientation", True)

    def __call__(self, rows: list[Any], advance: Advance) -> list[np.ndarray]:
        def picture(row: int) -> Picture:
            return Picture(read_file(Path(rows[row][0])).content, rows[row][0], self._upright)

        def take(some: np.ndarray) -> Batch:
            images = crop_all(picture, some.tolist(), self._cropping, None, 0, available_workers())
            return {"image": images @ _LUMA[:, None] if self._is_grey else images}

        return self._outputs(np.arange(len(rows)), take, advance)


class _OnTexts(_Runner):
    def __init__(self, checkpoint: Checkpoint, loaded: EvalModel, batch_size: int) -> None:
        super().__init__(loaded, batch_size)
        manifest = checkpoint.manifest
        self._tokenizer = load_tokenizer(str(manifest.tokenizer))
        if has_other_tokenizer(manifest.conventions, {"tokenizer": self._tokenizer.signature}):
            raise JComposerError(
                printable(f"The tokenizer {manifest.tokenizer} has changed since the run. Restore it.")
            )
        settings = written_arguments(manifest.config["train_dataset"])
        most = settings.get("max_seq_length") or settings.get("seq_len") or _MOST_TOKENS
        self._most = min(most, loaded.abstract.job.inspect(context_length) or most)
        self._has_types = "token_type_ids" in manifest.sample_shapes()

    def __call__(self, rows: list[Any], advance: Advance) -> list[Any]:
        ids, types = encode_texts(self._tokenizer, list(zip(*rows, strict=True)), self._most)
        self.cut += int(np.sum(ids.lengths() == self._most))
        return self._on_ids(ids, types if self._has_types else None, advance)

    def _on_ids(self, ids: Ragged, types: Ragged | None, advance: Any) -> list[np.ndarray]:
        def take(rows: np.ndarray) -> Batch:
            length = min(max(1 << int(ids.lengths(rows).max() - 1).bit_length(), _SHORTEST), self._most)
            padded, mask = ids.padded(rows, length, self._tokenizer.pad_id or 0)
            more = {"token_type_ids": types.padded(rows, length, 0)[0]} if types else {}
            return {"input_ids": padded, "attention_mask": mask, **more}

        return self._outputs(np.argsort(ids.lengths(), kind="stable"), take, advance)


class _OnWords(_OnTexts):
    def __call__(self, rows: list[Any], advance: Advance) -> list[Any]:
        """The logits of each word, or None if it has no token. A long row is read in pieces."""
        ids, pieces = [], []
        for row, words in enumerate(rows):
            start = 0
            while start < len(words):
                own, firsts = encode_words(self._tokenizer, words[start : start + self._most], self._most)
                ids.append(own)
                pieces.append((row, start, firsts))
                start += 1 + max(firsts, default=0)
        logits: list[list[Any]] = [[None] * len(words) for words in rows]
        for (row, start, firsts), outputs in zip(pieces, self._on_ids(Ragged.of(ids), None, bool), strict=True):
            for word, token in firsts.items():
                logits[row][start + word] = outputs[token]
        advance(len(rows))
        return logits


_RUNNERS = {"image": _OnImages, "text": _OnTexts, "words": _OnWords}


class _Answers:
    """From one row's outputs to its `columns`."""

    def __init__(self, kind: str, manifest: Manifest, count: int, all_classes: bool) -> None:
        self._kind, self._is_sigmoid = (
            kind,
            kind == "list" or name_of(manifest.config["task"]) == "sigmoid_classification",
        )
        numbered = {"classes": {str(number): number for number in range(count)}}
        self._names = class_names(manifest.conventions if manifest.conventions.get("classes") else numbered, count)
        self._by_class = [f"probability_{name}" for name in self._names] if all_classes else []
        self.columns = {"vector": ["embedding"], "number": ["label"]}.get(
            kind, ["label", "probability", *self._by_class]
        )

    def __call__(self, outputs: Any) -> dict[str, Any]:
        if self._kind == "tags":
            words = [{"label": None, "probability": None} if x is None else self._classified(x) for x in outputs]
            return {name: [word[name] for word in words] for name in self.columns}
        if self._kind in ("vector", "number"):
            return {self.columns[0]: _floats(np.squeeze(outputs))}
        return self._classified(outputs)

    def _classified(self, logits: np.ndarray) -> dict[str, Any]:
        if not np.isfinite(logits).all():
            raise JComposerError(
                "The model's outputs are not finite, so it predicts no class. Try an earlier checkpoint."
            )
        logits = logits.astype(np.float64)
        chances = np.exp(logits - (np.logaddexp(0, logits) if self._is_sigmoid else np.logaddexp.reduce(logits)))
        ranked = np.argsort(-logits, kind="stable")
        chosen = ranked[logits[ranked] > 0] if self._kind == "list" else ranked[0]
        label = [self._names[each] for each in chosen] if self._kind == "list" else self._names[chosen]
        by_class = dict(zip(self._by_class, _floats(chances), strict=True)) if self._by_class else {}
        return {"label": label, "probability": _floats(chances[chosen]), **by_class}


def _floats(values: Any) -> Any:
    """With the digits of float32, and no more."""
    return np.asarray(values, np.float32).astype(str).astype(float).tolist()
