"""An in-context-learning task, put to a run's model: one class for each way of answering."""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import numpy as np

from ..core.model.abstract_model import AbstractModel
from ..core.model.variables import Variables
from ..data.language.icl import ICL, Questions
from ..data.language.questions import Question
from ..data.language.tokenizer import load_tokenizer
from ..data.pipeline.loader import Loader
from ..parallel import World
from ..utils.components import as_list, import_named
from ..utils.errors import JComposerError, at, printable, require, warn
from .completion import Completions, Decoding
from .encoding import Encoder, Limits
from .grading import calibration_error, cut_at, cut_code, is_answer, pass_at_k
from .samples import LogTable, check_samples_path, keep_samples
from .scoring import Scores, Scoring
from .sweep import Sweep, Watch

__all__ = ["Exam", "exam_for"]

Grades = dict[str, np.ndarray]  # by metric, with a row for each question
Apply = Callable[[Sweep], Any]

_CALIBRATION = "expected_calibration_error"
_TOKENS_TO_SEE_A_WORD_END = 2  # as in the ".5" after "1"
_SPARE_TOKENS = 10


def exam_for(task: ICL, loader: Loader, model: AbstractModel, label: str) -> "Exam":
    source = loader.source
    assert isinstance(source, Questions)
    limits = model.job.inspect(Limits.of)
    if task.max_seq_len:
        fits = task.max_seq_len <= (limits.length or task.max_seq_len)
        require(fits, "max_seq_len", f"is more than the model's {limits.length} positions.")
        limits = dataclasses.replace(limits, length=task.max_seq_len)
    encoder = Encoder(load_tokenizer(source.tokenizer), limits)
    return _EXAMS[source.kind](task, source.data, encoder, model, label, loader.world)


class Exam:
    """Scores every option. As it stands it grades `language_modeling`, which has one."""

    metrics: tuple[str, ...] = ("accuracy", _CALIBRATION)

    def __init__(
        self, task: ICL, questions: Sequence[Question], encoder: Encoder, model: AbstractModel, label: str, world: World
    ) -> None:
        self._task, self._questions, self._label, self._world = task, questions, label, world
        # Equal options share a row, so that rounding cannot break their tie.
        places = {option: question.place for question in questions for option in question.options}
        numbers = {option: number for number, option in enumerate(places)}
        self._options = [np.array([numbers[option] for option in question.options]) for question in questions]
        self._golds = np.array([rows[each.gold] for rows, each in zip(self._options, questions, strict=True)])

        endings = self._endings(encoder, list(places))
        for place, ending in zip(places.values(), endings, strict=True):
            if not 0 < len(ending) <= encoder.room():
                problem = f"a continuation has {len(ending)} tokens, and must have 1 to {encoder.room()}"
                raise JComposerError(printable(f"{place}: {problem}. Correct that row, or raise max_seq_len."))
        prompts = encoder.prompts([prompt for prompt, _ in places], [len(ending) for ending in endings])
        scoring = Scoring(prompts, endings, encoder.limits.length)
        self.sweeps = [Sweep(model, scoring.buckets, scoring)]
        self._prepare(encoder, model, longest=max(map(len, endings)))

    def keys(self, metrics: Collection[str]) -> tuple[str, ...]:
        return (f"loss/{self._label}/total", *(f"{prefix}/{name}" for prefix in self._groups() for name in metrics))

    def __call__(
        self, variables: Variables, seed: jax.Array, size: int, watch: Watch = iter, log_table: LogTable | None = None
    ) -> dict[str, float]:
        """All metrics, from batches of `size` sequences."""

        def run(sweep: Sweep) -> Any:
            return sweep(variables, seed, size, watch)

        scores: Scores = run(self.sweeps[0])
        grades = self._grades(scores, run, log_table)
        # Among logits that are no numbers the first is the largest, which may happen to be the right answer.
        is_void = np.array([not np.isfinite(scores.confidence[rows]).all() for rows in self._options])
        grades = {name: np.where(is_void, np.nan, values.T).T for name, values in grades.items()}
        loss = scores.loss[self._golds].sum(dtype=float) / scores.tokens[self._golds].sum()
        results = {f"loss/{self._label}/total": loss}
        for (prefix, rows), (name, values) in itertools.product(self._groups().items(), grades.items()):
            own = values[rows]
            results[f"{prefix}/{name}"] = calibration_error(*own.T) if name == _CALIBRATION else own.mean()
        return {key: float(value) for key, value in results.items()}

    def _groups(self) -> dict[str, np.ndarray]:
        """The questions under each prefix of keys."""
        categories = np.array([question.category or "" for question in self._questions])
        groups = {f"metrics/{self._label}/{name}": categories == name for name in np.unique(categories) if name}
        return {f"metrics/{self._label}": np.ones(len(categories), bool)} | groups

    def _endings(self, encoder: Encoder, options: list[tuple[str, str]]) -> list[np.ndarray]:
        return encoder.continuations([ending for _, ending in options])

    def _prepare(self, encoder: Encoder, model: AbstractModel, longest: int) -> None:
        """`longest` is the most tokens of a continuation."""

    def _grades(self, scores: Scores, run: Apply, log_table: LogTable | None) -> Grades:
        is_right, confidence = scores.is_greedy[self._golds], scores.confidence[self._golds]
        return {"accuracy": is_right, _CALIBRATION: np.stack([is_right, confidence], 1)}


class _Choices(Exam):
    """`multiple_choice` and `schema`. As in Composer, calibration goes by mean probability, and not by mean loss."""

    def _grades(self, scores: Scores, run: Apply, log_table: LogTable | None) -> Grades:
        losses, is_right, calibration = scores.loss / scores.tokens, [], []
        for rows, question in zip(self._options, self._questions, strict=True):
            shares = scores.mean_probability[rows] + np.finfo(float).tiny
            is_right.append(losses[rows].argmin() == question.gold)
            calibration.append((shares.argmax() == question.gold, shares.max() / shares.sum()))
        return {"accuracy": np.array(is_right), _CALIBRATION: np.array(calibration)}


class _Generated(Exam):
    """The gold continuation gives the loss, and generations give the rest."""

    def _generating(self, encoder: Encoder, model: AbstractModel, **defaults: Any) -> None:
        task = self._task
        prompts = [question.options[0][0] for question in self._questions for _ in range(task.generations_per_sample)]
        defaults["max_new_tokens"] = min(defaults["max_new_tokens"], encoder.room())
        with at("generation_kwargs"):
            self._completions = Completions(encoder, prompts, Decoding.of(task.generation_kwargs or {}, **defaults))
        self.sweeps.append(Sweep(model, self._completions.buckets, self._completions.decoding))
        check_samples_path(task.samples_path)

    def _texts(self, run: Apply) -> list[str]:
        stops = as_list(self._task.early_stopping_criteria)
        return [cut_at(text, stops) for text in self._completions.texts(run(self.sweeps[1]))]

    def _keep(self, texts: list[str], verdicts: Sequence[bool | None], log_table: LogTable | None) -> None:
        names = [str(question.row.get("task_id", number)) for number, question in enumerate(self._questions)]
        rows = list(zip(np.repeat(names, len(texts) // len(names)).tolist(), texts, verdicts, strict=True))
        keep_samples(rows, self._label, self._task.samples_path if self._world.rank == 0 else None, log_table)


class _Answers(_Generated):
    metrics = ("accuracy",)

    def _prepare(self, encoder: Encoder, model: AbstractModel, longest: int) -> None:
        aliases = encoder.continuations([answer for question in self._questions for answer in question.answers])
        spare = _SPARE_TOKENS if self._task.cot_delimiter else _TOKENS_TO_SEE_A_WORD_END
        self._generating(encoder, model, max_new_tokens=max(longest, *map(len, aliases)) + spare)

    def _grades(self, scores: Scores, run: Apply, log_table: LogTable | None) -> Grades:
        texts, delimiter, verdicts = self._texts(run), self._task.cot_delimiter, []
        for text, question in zip(texts, self._questions, strict=True):
            answer = text.rpartition(delimiter)[2] if delimiter else text
            verdicts.append(is_answer(answer, question.answers, normalize=self._task.do_normalization))
        self._keep(texts, verdicts, log_table)
        return {"accuracy": np.array(verdicts)}


class _Code(_Generated):
    def _endings(self, encoder: Encoder, options: list[tuple[str, str]]) -> list[np.ndarray]:
        return encoder.after(*zip(*options, strict=True))

    def _prepare(self, encoder: Encoder, model: AbstractModel, longest: int) -> None:
        with at("runner"):
            self._runner = import_named(self._task.runner) if isinstance(self._task.runner, str) else self._task.runner
        require(self._runner is None or callable(self._runner), "runner", "must be a function, or module:function.")
        self._tries = {f"pass@{k}": k for k in as_list(self._task.pass_at_k)} if self._runner else {}
        self.metrics = tuple(self._tries)
        self._generating(encoder, model, max_new_tokens=longest + _SPARE_TOKENS, temperature=0.2)

    def _grades(self, scores: Scores, run: Apply, log_table: LogTable | None) -> Grades:
        if not (self._runner or self._task.samples_path or log_table):
            warn(f"'{self._label}' generates no code, since nothing would use it. Set its runner or samples_path.")
            return {}
        count = self._task.generations_per_sample
        questions = [question for question in self._questions for _ in range(count)]
        texts = [cut_code(each.options[0][0], text) for each, text in zip(questions, self._texts(run), strict=True)]
        verdicts = list(map(self._verdict, questions, texts))
        self._keep(texts, verdicts, log_table)
        passed = np.array(verdicts, bool).reshape(-1, count).sum(1).tolist()
        return {name: np.array([pass_at_k(count, each, k) for each in passed]) for name, k in self._tries.items()}

    def _verdict(self, question: Question, text: str) -> bool | None:
        """The first process alone runs the code."""

        def passes() -> bool:
            verdict = self._runner(question.code + text, question.row)
            if not isinstance(verdict, bool | np.bool_):  # an exit status of 0 would count as a failure
                raise JComposerError(printable(f"The runner gave {verdict!r:.60}. Return True or False."))
            return bool(verdict)

        return self._world.first(passes) if self._runner else None


_EXAMS: dict[str, type[Exam]] = {
    "language_modeling": Exam,
    "multiple_choice": _Choices,
    "schema": _Choices,
    "question_answering": _Answers,
    "code_evaluation": _Code,
}
