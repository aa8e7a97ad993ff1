"""A generated answer beside its reference."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sft.rendering.conversation import Message
from sft.rendering.parse import split_reasoning


class Call(NamedTuple):
    name: str
    arguments: Any

    def __str__(self) -> str:
        return f"{self.name}({json.dumps(self.arguments, ensure_ascii=False, sort_keys=True, default=str)})"


class Reply(NamedTuple):
    """What a reply says, without its template's markup."""

    content: str
    calls: tuple[Call, ...] = ()
    has_reasoning: bool = False
    has_broken_call: bool = False
    """Whether it begins a call that cannot be read."""

    @classmethod
    def of_text(cls, text: str) -> "Reply":
        """For a text from no known template."""
        reasoning, content = split_reasoning(text)
        return cls(content, has_reasoning=bool(reasoning))

    @classmethod
    def of_message(cls, message: Message, call_mark: str = "") -> "Reply":
        """`message` is from `Renderer.parse`, which leaves a broken call in the content. `call_mark` opens one."""
        given = message.get("tool_calls", ())
        calls = tuple(Call(x["function"]["name"], x["function"]["arguments"]) for x in given)
        is_broken = bool(call_mark) and call_mark in message["content"]
        return cls(message["content"], calls, bool(message.get("reasoning_content")), is_broken)

    def __str__(self) -> str:
        return "\n".join(filter(None, [self.content.strip(), *map(str, self.calls)]))


class Answer(NamedTuple):
    text: str
    """As it was generated."""
    reference: str
    stopped: bool
    """False if it was cut off."""
    parsed: tuple[Reply, Reply] | None = None
    """The answer and the reference, as the model's template reads them."""
    counts_for_text: bool = True
    """Whether the scores of text take it. They take a conversation's last reply."""
    counts_for_calls: bool = True
    """Whether `tool_calls` takes it. That takes every reply in a conversation with tools."""
    row: Mapping[str, Any] = {}
    """Its record in the eval data, if a function of the user's takes that."""
    own_values: Mapping[str, Mapping[str, float]] = {}
    """What each of the user's functions has given it already, so that none is called twice."""
    tokens: Sequence[int] = ()
    """With the stop token, if a reward or a teacher is to read them."""

    @property
    def replies(self) -> tuple[Reply, Reply]:
        return self.parsed or (Reply.of_text(self.text), Reply.of_text(self.reference))

    @property
    def prediction(self) -> str:
        """Without reasoning, or space at the ends. An answer that was cut off equals no reference."""
        return str(self.replies[0]) + ("" if self.stopped else "…")

    @property
    def expected(self) -> str:
        return str(self.replies[1])

    @property
    def texts(self) -> tuple[str, str]:
        """For a user's function: each as it was written if it has reasoning or calls, and otherwise its content."""
        answer, reference = (
            text if reply.calls or reply.has_reasoning else reply.content
            for text, reply in zip((self.text, self.reference), self.replies, strict=True)
        )
        return answer, reference
