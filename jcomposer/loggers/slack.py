"""Messages in a Slack channel."""

import html
import os
import re
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..callbacks import Run
from ..utils.errors import ConfigError, at, one_line, require
from ..utils.time import Time
from .logger import Outcome, RunInfo
from .sampling import Sampler, position
from .terminal import shown
from .tracker import Tracker

__all__ = ["SlackLogger"]

Block = dict[str, Any]

_MOST_BLOCKS = 50  # in a message
_MOST_CHARACTERS = 3000  # in a block


class SlackLogger(Tracker):
    """Posts what has gathered every ten seconds, and how the run ended.

    Args:
        include_keys: Regular expressions for the start of the keys to post, of metrics and of hyperparameters.
        formatter_func: Takes those values and a `header`, and returns Slack's blocks.
        log_interval: The least time between posted steps. Evaluations are always posted.
        slack_logging_api_key: A bot's token. By default `SLACK_LOGGING_API_KEY`.
        channel_id: By default `SLACK_LOGGING_CHANNEL_ID`.
    """

    module, extra = "slack_sdk", "slack"
    flush_seconds = 10.0

    def __init__(
        self,
        include_keys: Sequence[str] = ("loss/", "metrics/"),
        formatter_func: Callable[..., list[Block]] | None = None,
        log_interval: Time | str | int = "1ba",
        max_logs_per_message: int = _MOST_BLOCKS,
        slack_logging_api_key: str | None = None,
        channel_id: str | None = None,
        base_url: str = "https://slack.com/api/",
        timeout: float = 30.0,
    ) -> None:
        super().__init__(True, timeout)
        require(1 <= max_logs_per_message <= _MOST_BLOCKS, "max_logs_per_message", "must lie between 1 and 50.")
        try:
            self._include = [re.compile(pattern) for pattern in include_keys]
        except re.error as error:
            raise ConfigError(f"{error.pattern!r} is not a regular expression: {error}.", ("include_keys",)) from None
        self._format, self._sampler, self._size = formatter_func or _blocks, Sampler(log_interval), max_logs_per_message
        self._token = slack_logging_api_key or os.environ.get("SLACK_LOGGING_API_KEY")
        self._channel, self._base_url = channel_id or os.environ.get("SLACK_LOGGING_CHANNEL_ID", ""), base_url

    def init(self, run: Run) -> None:
        super().init(run)
        with at("loggers", "slack"):
            require(self._token, "slack_logging_api_key", "is required. Set SLACK_LOGGING_API_KEY to a bot's token.")
            require(self._channel, "channel_id", "is required. Give it, or set SLACK_LOGGING_CHANNEL_ID.")
        self._sampler.plan(run.timeline, run.last_step)

    def begin(self, run: RunInfo) -> None:
        from slack_sdk import WebClient

        self._client = WebClient(self._token, self._base_url, max(1, int(self.timeout / 3)), retry_handlers=[])
        self._run, self._blocks = run, deque[Block]()

    def log_hyperparameters(self, hyperparameters: Mapping[str, Any]) -> None:
        self._add(hyperparameters, self._run.name)

    def log_metrics(self, metrics: Mapping[str, float], step: int) -> None:
        admitted = self._sampler.admitted(metrics, self.stamp.clock)
        self._add(admitted, f"{self._run.name} {position(step, self._run.last_step)}")

    def flush(self) -> None:
        from slack_sdk.errors import SlackApiError

        while blocks := list(self._blocks)[: self._size]:
            try:
                title = html.escape(one_line(self._run.name), quote=False)  # which keeps <!channel> from notifying
                self._client.chat_postMessage(channel=self._channel, text=title, blocks=blocks, mrkdwn=False)
            except SlackApiError as error:
                if (status := error.response.status_code) == 429 or status >= 500:
                    raise ConnectionError(f"Slack answered {status}") from None
                self._blocks.clear()
                raise RuntimeError(f"Slack answered {error.response.get('error', status)}") from None
            for _ in blocks:
                self._blocks.popleft()

    def end(self, outcome: Outcome) -> None:
        self._blocks = deque(_blocks({}, header=f"{self._run.name} has {outcome}, at step {self.stamp.clock.batch}."))
        self.flush()

    def _add(self, values: Mapping[str, Any], header: str) -> None:
        if chosen := {key: value for key, value in values.items() if any(each.match(key) for each in self._include)}:
            self._blocks.extend(self._format(chosen, header=header))


def _blocks(values: Mapping[str, Any], *, header: str) -> list[Block]:
    lines = [header, *(f"{key}: {shown(x) if isinstance(x, float) else x}" for key, x in values.items())]
    text = "\n".join(map(one_line, lines))
    parts = (text[start : start + _MOST_CHARACTERS] for start in range(0, len(text), _MOST_CHARACTERS))
    return [{"type": "section", "text": {"type": "plain_text", "text": part, "emoji": False}} for part in parts]
