"""A run's first examples as its model gets them, with counts of the data. Nothing is trained."""

import dataclasses
import io
import math
import os
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image, ImageDraw, ImageFont
from PIL.PngImagePlugin import PngInfo

from ..config import load, with_overrides
from ..config.resolve import resolve
from ..core.random import named_key
from ..core.step.method import Context
from ..core.task.batch import Batch, count_rows
from ..core.task.losses import IGNORE_INDEX
from ..core.task.task import Blend
from ..data.language.token_rows import TokenRows
from ..data.pipeline.loader import Loader
from ..loggers.pictures import as_pillow, pictures
from ..models import Classification, LanguageModeling, MaskedLanguageModeling, MultiLabel, SequenceToSequence
from ..storage.ownership import check_replaceable
from ..storage.urls import local
from ..utils.errors import ConfigError, JComposerWarning, printable, require
from .plan import Plan, plan_run
from .showing import Viewer, shortened

__all__ = ["Preview", "preview"]

_OPEN, _CLOSE = "\N{MATHEMATICAL LEFT WHITE SQUARE BRACKET}", "\N{MATHEMATICAL RIGHT WHITE SQUARE BRACKET}"
_ARROW = "\N{RIGHTWARDS ARROW}"
_TEXTS, _IMAGES = 4, 32  # by default
_SURVEYED_ROWS, _COUNTED_ROWS = 1024, 2**20
_MOST_CLASSES = 20
_LONGEST_TEXT = 2000  # characters
_TILE, _GAP, _COLUMNS = 128, 6, 8
_MARK = "jcomposer preview"
# For each entry of token ids: its title, its mask and its labels.
_SEQUENCES = {
    "input_ids": ("input", "attention_mask", "labels"),
    "rejected_ids": ("rejected", "rejected_mask", "rejected_labels"),
    "positive_ids": ("positive", "positive_mask", ""),
}


@dataclass(frozen=True, eq=False)
class Preview:
    """Print it to read it.

    Attributes:
        counts: Sentences on the data's size, classes and lengths, and on what was cut off.
        examples: Each one's text, or its label if it is an image.
        sheet: The images with their labels, if the inputs are images.
    """

    counts: list[str]
    examples: list[str]
    sheet: Image.Image | None = field(default=None, repr=False)

    def __str__(self) -> str:
        examples = [] if self.sheet else [f"Example {n}\n{text}" for n, text in enumerate(self.examples, 1)]
        return printable("\n\n".join([*examples, "\n".join(self.counts)]))

    def save(self, file: str | os.PathLike[str]) -> None:
        """Writes the sheet as a PNG file. It replaces only an earlier sheet."""
        if self.sheet is None:
            raise ConfigError("is for images, and this data has none. Leave it out.", ("out",))
        require(os.fspath(file).lower().endswith(".png"), "out", "must end in .png.")
        check_replaceable(place := local(Path(os.path.expanduser(file))), _MARK)  # noqa: PTH111  (pathlib's may raise)
        (details := PngInfo()).add_text("Software", _MARK)
        self.sheet.save(buffer := io.BytesIO(), "PNG", pnginfo=details)
        place.write(buffer.getvalue())


def preview(config: Any = None, *, rows: int | None = None, held_out: bool = False, **overrides: Any) -> Preview:
    """The first training examples, after augmentation and the methods of the first step. It writes no run.

    Args:
        config: Anything that `load` takes. It and the `overrides` are as for `train`.
        rows: How many to show. By default 32 images, or 4 of anything else.
        held_out: Whether to show the first evaluator's examples instead.
    """
    require(rows is None or 1 <= rows <= _SURVEYED_ROWS, "rows", f"must lie between 1 and {_SURVEYED_ROWS:,}.")
    given = with_overrides(load({} if config is None else config), overrides)
    given = dataclasses.replace(
        given, parallelism={}, keep_best=None, val_dataset=given.val_dataset if held_out else None
    )
    # The data sets warn of what they cut off.
    with given.locating_errors(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", JComposerWarning)
        plan = plan_run(resolve(given), "preview", devices=jax.local_devices()[:1], checks_step=False)
    require(plan.eval_runners or not held_out, "val_dataset", "is not set, so there are no held-out examples to show.")
    loader = plan.eval_runners[0].loader if held_out else plan.loader
    viewer = Viewer.of(plan.step.job, plan.manifest)

    shown: list[Batch] = []
    for step, item in enumerate(loader.padded(loader.epoch())):
        batch = jax.device_get(_as_given(plan, loader, item.batch, None if held_out else step))
        shown += [_row(batch, row) for row in range(count_rows(batch))]
        has_images = viewer.picture(shown[0]) is not None
        if len(shown) >= (wanted := rows or (_IMAGES if has_images else _TEXTS)):
            break
    counts = [*_counts(loader, viewer, "val_dataset" if held_out else "train_dataset")]
    counts += dict.fromkeys(str(each.message) for each in caught if issubclass(each.category, JComposerWarning))
    if not has_images:
        texts = ["\n".join(_lines(viewer, each)) for each in shown[:wanted]]
        legend = [f"The loss counts only what is in {_OPEN}brackets{_CLOSE}."] * any(_OPEN in text for text in texts)
        return Preview([*legend, *counts], texts)
    labels = [_label(viewer, each) for each in shown[:wanted]]
    return Preview(counts, labels, _sheet([_picture(plan, viewer, each) for each in shown[:wanted]], labels))


def _as_given(plan: Plan, loader: Loader, batch: Batch, step: int | None) -> Batch:
    """With the random draws of that step. Evaluation has no `step`."""
    job, prepare = plan.step.job, loader.source.prepare

    def given(batch: Batch) -> Batch:
        if step is None:
            return prepare(batch, None) if prepare else batch
        key = jax.random.fold_in(named_key(jax.random.key(plan.config.seed), "train"), step)
        batch = prepare(batch, named_key(key, "data")) if prepare else batch
        for method, phase in zip(plan.step.program.methods, plan.step.phase_at(step), strict=True):
            if method.overrides("batch"):
                own = named_key(key, f"methods/{method.name}")
                batch = method.batch(Context(job, jnp.int32(step), own, phase, None, {}), batch)
        return batch

    with jax.transfer_guard("allow"):
        return jax.jit(given)(batch)


def _row(batch: Batch, row: int | slice) -> Batch:
    return jax.tree.map(lambda x: x[row], batch)


def _targets(viewer: Viewer, batch: Batch) -> Any:
    """None where a loss of the user's own finds them."""
    try:
        targets = viewer.task.targets(batch)
    except (ConfigError, TypeError):
        return None
    return getattr(targets, "labels", targets)  # of slices of volumes


def _label(viewer: Viewer, example: Batch) -> str:
    def named(targets: Any) -> str:
        if isinstance(targets, Blend):
            share = float(np.mean(targets.share))
            return f"{named(targets.own)} {1 - share:.0%}\n{named(targets.partner)} {share:.0%}"
        if not isinstance(targets, np.ndarray | np.generic) or targets.ndim > 1:
            return ""
        if isinstance(viewer.task, MultiLabel):
            return ", ".join(map(viewer.class_name, np.flatnonzero(np.greater(targets, 0.5)).tolist()))
        if isinstance(viewer.task, Classification) and not targets.ndim:
            return viewer.class_name(int(targets))
        if isinstance(viewer.task, Classification) and targets.dtype.kind == "f":
            likely = [(viewer.class_name(n), np.ravel(targets)[n]) for n in np.argsort(targets)[::-1][:2].tolist()]
            return "\n".join(name if x > 0.995 else f"{name} {x:.0%}" for name, x in likely if x >= 0.005)
        return shortened(" ".join(f"{x:.4g}" for x in np.ravel(targets).astype(float)))

    return named(_targets(viewer, example))


def _lines(viewer: Viewer, example: Batch) -> Iterator[str]:
    """Each of its sequences, with what is learnt marked, and its label."""
    if not (isinstance(example, Mapping) and np.ndim(example.get("input_ids", 0)) == 1):
        yield from (f"  input: {viewer.text(example)}", f"  label: {_label(viewer, example)}")
        return
    task, labels = viewer.task, example.get("labels", np.array(IGNORE_INDEX))
    is_pair, is_filled = "rejected_ids" in example, isinstance(task, MaskedLanguageModeling)
    if isinstance(task, LanguageModeling) and not is_pair:  # each position learns the next token
        is_learnt = np.roll(task.loss_weights(jax.tree.map(lambda x: x[None], example))[0] > 0, 1)
        labels = np.where(is_learnt, example.get("labels", example["input_ids"]), IGNORE_INDEX)
    is_tokens = is_pair or is_filled or isinstance(task, LanguageModeling)
    is_target = isinstance(task, SequenceToSequence)
    is_tags = np.shape(labels) == example["input_ids"].shape and isinstance(task, Classification)
    is_tags = is_tags and not (is_tokens or is_target) and labels.dtype.kind == "i"

    for name, (title, mask, partner) in _SEQUENCES.items():
        if name in example:
            ids, own = example[name], labels if name == "input_ids" else example.get(partner)
            own = own if own is not None and (is_tokens or is_tags) else np.full(len(ids), IGNORE_INDEX)
            kept = example[mask] != 0 if mask in example else slice(None)
            text = _marked(viewer, ids[kept], own[kept], are_tags=is_tags)
            yield f"  {'chosen' if is_pair and title == 'input' else title}: {text}".replace("\n", "\n    ").rstrip()
    if is_target:
        yield f"  target: {_OPEN}{shortened(viewer.decode(labels[labels >= 0]))}{_CLOSE}"
    elif not (is_tokens or is_tags or "positive_ids" in example) and (label := _label(viewer, example)):
        yield f"  label: {label}"


def _marked(viewer: Viewer, ids: np.ndarray, labels: np.ndarray, *, are_tags: bool) -> str:
    """Tokens that are their own labels share their brackets. Any other shows its label."""
    is_learnt = labels != IGNORE_INDEX
    differs = is_learnt & (are_tags | (labels != ids))
    starts = np.flatnonzero(np.r_[True, np.diff(is_learnt) | differs[1:] | differs[:-1]]).tolist() if len(ids) else []
    parts = []
    for start, piece in zip(starts, viewer.pieces(ids, starts), strict=True):
        label = viewer.class_name(int(labels[start])) if are_tags else viewer.decode(labels[start:][:1].clip(0))
        if differs[start]:
            parts.append(f"{' ' * piece.startswith(' ')}{_OPEN}{piece.strip(' ')}{_ARROW}{label.strip(' ')}{_CLOSE}")
        else:
            parts.append(f"{_OPEN}{shortened(piece)}{_CLOSE}" if is_learnt[start] else shortened(piece))
    shown = int(np.searchsorted(np.cumsum(list(map(len, parts))), _LONGEST_TEXT)) + 1
    rest = f" \N{HORIZONTAL ELLIPSIS} and {len(ids) - starts[shown]:,} more tokens" if shown < len(parts) else ""
    return "".join(parts[:shown]) + rest


def _counts(loader: Loader, viewer: Viewer, key: str) -> Iterator[str]:
    """Of all the rows where the source tells without a read, and otherwise of some batches."""
    source, task = loader.source, viewer.task
    size = "is a stream" if source.size is None else f"has {source.size:,} rows"
    yield f"{key} {size}, in batches of {loader.plan.size:,}."
    known = source.known()
    has_tokens = isinstance(known, Mapping) and "input_ids" in known
    is_whole = count_rows(known) == source.size and not has_tokens
    labels = _targets(viewer, known) if is_whole else source.labels()
    surveyed = loader.survey(math.ceil(_SURVEYED_ROWS / loader.plan.size)) if has_tokens or labels is None else []
    batches = [loader.padding.pad(each) if loader.padding else each for each in surveyed]
    seen = sum(map(count_rows, batches))
    sample = "" if seen == source.size else f" (of {seen:,} rows)"

    is_language = isinstance(task, LanguageModeling | MaskedLanguageModeling)
    if isinstance(task, Classification | MultiLabel) and not (is_language or isinstance(task, SequenceToSequence)):
        found = [np.asarray(_targets(viewer, each)) for each in batches] if labels is None else [np.asarray(labels)]
        if all(each.dtype.kind in "biuf" for each in found):
            yield from _class_counts(viewer, found, sample * (labels is None))
    if not has_tokens:
        return
    lengths = np.concatenate([np.count_nonzero(_mask(each).reshape(count_rows(each), -1), axis=1) for each in batches])
    if is_language:
        learnt = sum(int(np.count_nonzero(task.loss_weights(each))) for each in batches)
        yield f"The loss counts {learnt / max(lengths.sum(), 1):.0%} of the tokens{sample}."
    if source.size and source.counts_tokens and "attention_mask" in known:
        rows = np.arange(0, source.size, 1 + source.size // _COUNTED_ROWS)
        lengths, sample = loader.count_tokens(rows, 0), ""
    low, middle, high = np.percentile(lengths, [0, 50, 100])
    yield f"Tokens in a row{sample}: {low:,.0f} at least, {middle:,.0f} at the median, and {high:,.0f} at most."
    if isinstance(source, TokenRows):
        cut = np.count_nonzero(source.row_lengths(np.arange(source.size or 0), 0) >= source.max_length)
        yield f"Cut off at {source.max_length:,} tokens: {cut:,} of the rows."


def _mask(batch: Batch) -> np.ndarray:
    return batch.get("attention_mask", np.ones_like(batch["input_ids"]))


def _class_counts(viewer: Viewer, labels: list[np.ndarray], sample: str) -> Iterator[str]:
    def numbers(x: np.ndarray) -> np.ndarray:
        if isinstance(viewer.task, MultiLabel):
            return np.nonzero(x.reshape(len(x), -1) > 0.5)[1]
        return (x.argmax(-1) if x.dtype.kind == "f" else x[x >= 0]).ravel().astype(int)

    named = 1 + max(viewer.conventions.get("classes", {}).values(), default=0)
    counts = np.bincount(np.concatenate(list(map(numbers, labels))), minlength=named)
    ranked, half = np.argsort(-counts, kind="stable").tolist(), _MOST_CLASSES // 2
    listed = ranked if len(ranked) <= _MOST_CLASSES else ranked[:half] + ranked[-half:]
    yield f"{len(ranked):,} classes{sample}{', of which the commonest and the rarest are' * (listed != ranked)}:"
    width = max(len(viewer.class_name(number)) for number in listed)
    for number in listed:
        share = counts[number] / max(counts.sum(), 1)
        yield f"  {viewer.class_name(number):<{width}}  {counts[number]:>9,}  {share:>6.1%}"


def _picture(plan: Plan, viewer: Viewer, example: Batch) -> Any:
    """With its mask over it, if it has one."""
    image, targets = viewer.picture(example, plan.step.job.normalization), _targets(viewer, example)
    assert image is not None
    while isinstance(targets, Blend):
        targets = targets.own
    is_mask = np.shape(targets) == image.shape[:2] and targets.dtype.kind in "iu"
    *_, (_, _, picture) = pictures(image[None], {"label": targets[None]} if is_mask else None)
    return as_pillow(picture).convert("RGB")


def _sheet(images: list[Image.Image], labels: list[str]) -> Image.Image:
    """Small images are enlarged by a whole factor, so that their pixels stay as they are."""
    side = max(max(image.size) for image in images)
    scale = math.ceil(_TILE / side) if side <= 2 * _TILE else 2 * _TILE / side
    width, height = (round(scale * max(sizes)) for sizes in zip(*(image.size for image in images), strict=True))
    font, lines = ImageFont.load_default(13), max(label.count("\n") + 1 for label in labels)
    across, down, columns = max(width, _TILE) + _GAP, height + 16 * lines + 2 * _GAP, min(len(images), _COLUMNS)
    sheet = Image.new("RGB", (columns * across + _GAP, math.ceil(len(images) / columns) * down + _GAP), "white")
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        left, top = _GAP + index % columns * across, _GAP + index // columns * down
        size = (max(1, round(scale * image.width)), max(1, round(scale * image.height)))
        sheet.paste(image.resize(size, Image.Resampling.NEAREST if scale >= 1 else None), (left, top))
        caption = Image.new("RGB", (across - _GAP, 16 * lines + 2), "white")  # which cuts off a long name
        ImageDraw.Draw(caption).multiline_text((0, 1), printable(label), "black", font, spacing=3)
        sheet.paste(caption, (left, top + height + 1))
    return sheet
