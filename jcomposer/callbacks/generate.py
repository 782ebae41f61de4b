"""What the model makes of a few prompts, as it trains."""

from collections.abc import Sequence
from typing import Any

from ..core.timeline.clock import Clock, Interval
from ..data.language.tokenizer import load_tokenizer
from ..prompting.completion import Completions, Decoding
from ..prompting.encoding import Encoder, Limits
from ..prompting.sweep import Sweep
from ..utils.components import as_list
from ..utils.errors import ConfigError, at, require
from ..utils.time import Time
from .callback import Callback
from .run import Run

__all__ = ["Generate"]


class Generate(Callback):
    """Logs a table at each interval, and when the training ends.

    Args:
        batch_size: By default, all prompts at once.
        tokenizer: By default, the run's.
        chat: Whether each prompt is a user's message, to be put in the tokenizer's chat template.
        name: The table's.
        **generate_kwargs: `max_new_tokens`, `temperature`, `top_k`, `top_p`, `do_sample` and `eos_token_id`.
    """

    steers = False

    def __init__(
        self,
        prompts: str | Sequence[str],
        interval: Time | str | int,
        batch_size: int | None = None,
        *,
        tokenizer: str | None = None,
        chat: bool = False,
        name: str = "generations",
        **generate_kwargs: Any,
    ) -> None:
        require(batch_size is None or batch_size >= 1, "batch_size", "must be 1 or more.")
        self._prompts, self._period = as_list(prompts), Time.parse(interval)
        self._batch_size, self._tokenizer, self._chat = batch_size or len(self._prompts), tokenizer, chat
        self._decoding, self._name = Decoding.of(generate_kwargs), name
        self._clock, self._done_at = Clock(), -1

    def init(self, run: Run) -> None:
        """What would fail at the first interval is refused now."""
        model, tokenizer = run.train_step.abstract_model, self._tokenizer or run.tokenizer
        with at("callbacks", "generate"):
            listed = (
                spec["generate"] for spec in run.config["callbacks"] if "generate" in spec and isinstance(spec, dict)
            )
            is_alone = [args["name"] for args in listed].count(self._name) <= 1
            require(
                is_alone, "name", f"{self._name!r} is taken by another generate callback. Give each a name of its own."
            )
            if tokenizer is None:
                raise ConfigError("is required, since the run has none. For example, bytes.", ("tokenizer",))
            with at("interval"):
                self._interval = Interval.plan([self._period], run.timeline)
            encoder = Encoder(load_tokenizer(tokenizer), model.job.inspect(Limits.of))
            self._completions = Completions.of(encoder, self._prompts, self._decoding, chat=self._chat)
            self._sweep = Sweep(model, self._completions.buckets, self._completions.decoding)
            self._sweep.traces(self._batch_size)

    def after_load(self, run: Run) -> None:
        self._clock, self._done_at = run.clock, -1

    def batch_end(self, run: Run) -> None:
        before, self._clock = self._clock, run.clock
        if self._interval.fires(before, run.clock):
            self._generate(run)

    epoch_end = batch_end

    def fit_end(self, run: Run) -> None:
        self._generate(run)

    def _generate(self, run: Run) -> None:
        if self._done_at != run.step:
            tokens = self._sweep(run.train_step.eval_variables(run.state), run.state.seed, self._batch_size)
            rows = list(zip(self._prompts, self._completions.texts(tokens), strict=True))
            run.log_table(self._name, ("prompt", "generation"), rows)
            self._done_at = run.step
