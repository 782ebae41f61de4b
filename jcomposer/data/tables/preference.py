"""The `preference` data set: a prompt, a response that is preferred, and one that is not."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...core.task.losses import IGNORE_INDEX
from ...utils.errors import JComposerError, printable
from ..language.documents import Encoder
from ..language.messages import Message, as_messages, as_text
from ..language.token_rows import Ragged
from ..pipeline.source import Source
from .cells import as_list, cell_of, is_empty
from .tabular import Row, Tabular

__all__ = ["Preference"]


@dataclass(frozen=True, eq=False, kw_only=True)
class Preference(Tabular):
    """Each cell is a text, or a list of messages. Two whole chats that begin alike need no prompt.

    Attributes:
        prompt: The name of its column, as are `chosen` and `rejected`.
        chat: Whether texts become a user's message and the replies to it, and go through the chat template.
    """

    prompt: str = "prompt"
    chosen: str = "chosen"
    rejected: str = "rejected"
    chat: bool = False
    max_seq_length: int = 1024

    @property
    def default_task(self) -> str:
        return "dpo"

    @property
    def columns(self) -> Sequence[str]:
        return self.prompt, self.chosen, self.rejected

    def read(self, train: bool) -> Source:
        tokenizer = self._tokenizer()
        rows = self._rows(train, lambda place, record: self._parsed(place, record, tokenizer.chat_template))
        rows, data = self._split(rows, np.zeros(len(rows), np.int32), train), dict[str, Ragged]()
        for side, names in enumerate([("input_ids", "labels"), ("rejected_ids", "rejected_labels")]):
            records = (
                (row.place, {**row.inputs[1], "prompt": row.inputs[0], "response": row.label[side]}) for row in rows
            )
            spans = Encoder(tokenizer, {"prompt": "prompt"}, bare=False).of_records(records, "the table")
            ids, labels = [], []
            for row, span in zip(rows, spans, strict=True):
                ids.append(own := np.asarray(span.ids, np.int32)[: self.max_seq_length])
                labels.append(np.where(np.asarray(span.learnt)[: len(own)], own, IGNORE_INDEX))
                if (labels[-1][1:] == IGNORE_INDEX).all():
                    problem = f"the prompt leaves no room for a response in {self.max_seq_length:,} tokens"
                    raise JComposerError(printable(f"{row.place}: {problem}. Raise max_seq_length, or remove the row."))
            data |= dict(zip(names, map(Ragged.of, (ids, labels)), strict=True))
        return self._tokens(data, rows, train, {}, {})

    def _parsed(self, place: str, record: Mapping[str, Any], template: object) -> Row:
        """Its inputs are the prompt and what else a template takes, and its label the two responses."""

        def read(column: str) -> Any:
            if is_empty(cell := cell_of(record, column)):
                raise JComposerError(f"the {column} is empty. Fill it in, or remove the row.")
            is_chat = isinstance(cell, list) or (isinstance(cell, str) and cell.lstrip().startswith(("[{", "[\n")))
            if is_chat and (messages := as_list(cell, column)) is not None:
                return as_messages(messages, template)
            return as_text(cell, column)

        responses = [read(column) for column in (self.chosen, self.rejected)]
        extras = {key: record[key] for key in ("tools", "documents", "chat_template_kwargs") if key in record}
        if all(isinstance(each, list) and each and each[0]["role"] != "assistant" for each in responses):
            shared = _shared_turns(*responses)
            return Row(place, (responses[0][:shared], extras), [each[shared:] for each in responses])
        prompt = read(self.prompt)
        if self.chat or any(isinstance(each, list) for each in (prompt, *responses)):
            prompt, responses = _as_chat(prompt, "user"), [_as_chat(each, "assistant") for each in responses]
        return Row(place, (prompt, extras), responses)


def _as_chat(cell: Any, role: str) -> list[Message]:
    return cell if isinstance(cell, list) else [{"role": role, "content": cell}]


def _shared_turns(chosen: Sequence[Message], rejected: Sequence[Message]) -> int:
    count = next((turn for turn, (a, b) in enumerate(zip(chosen, rejected, strict=False)) if a != b), None)
    count = min(len(chosen), len(rejected)) - 1 if count is None else count
    if chosen[count]["role"] != "assistant" or rejected[count]["role"] != "assistant":
        raise JComposerError(f"the two chats differ in message {count + 1}, which is no reply. Give them one prompt.")
    return count
