"""Finding the assistant's words in a rendered conversation, for any chat template.

The conversation is rendered once as it is and once with marks in place of its contents. The marks show what the
template itself writes between the contents, so the real text is walked from piece to piece and never searched.
"""

import functools
from dataclasses import dataclass
from typing import Any

from sft.data.conversation import BadRow, Conversation, Message
from sft.data.template import MARK, MARKS, Template
from sft.data.tool_turns import Span, locate_by_turn, without_earlier_reasoning


@dataclass(frozen=True)
class Rendered:
    text: str
    spans: list[Span]
    """The supervised characters: each reply and the token that ends it."""
    notes: tuple[str, ...] = ()
    """What was done to the conversation on the way; keys of `audit.NOTES`."""


class ChatFormat:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.template = Template(tokenizer)
        self._skeleton = functools.lru_cache(maxsize=256)(self._render_skeleton)

    def render(self, conversation: Conversation) -> Rendered:
        messages, notes = self._fold_system(conversation.messages)
        shift = len(conversation.messages) - len(messages)
        located = self._walk(messages, conversation.tools)
        if located is None:
            located = locate_by_turn(self.template, messages, conversation.tools, first_number=1 + shift)
            if without_earlier_reasoning(messages, *located):
                notes += ("earlier_reasoning",)
        text, spans = located
        if spans and not self.template.stop:
            last, eos = max(spans), self.tokenizer.eos_token
            start, end = spans[last]
            text, spans[last] = text[:end] + eos + text[end:], (start, end + len(eos))
        wanted = [span for index, span in spans.items() if index + shift not in conversation.unweighted]
        return Rendered(text, wanted, notes)

    def prompt(self, messages: list[Message]) -> str:
        """The text that asks for the next reply, as training showed it."""
        return self.template.render(self._fold_system(messages)[0], prompt=True)

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def stop_ids(self) -> list[int]:
        """The token that ends a turn, if that is one token, and the tokenizer's end of text."""
        added = self.tokenizer.get_added_vocab()
        ends = [token for text, token in added.items() if text.strip() and self.template.stop.endswith(text)]
        return [token for token in (*ends, self.tokenizer.eos_token_id) if token is not None]

    def _fold_system(self, messages: list[Message]) -> tuple[list[Message], tuple[str, ...]]:
        roles = tuple(message["role"] for message in messages)
        if roles[:2] != ("system", "user") or self._keeps_system:
            return messages, ()
        system, user, *rest = messages
        content = "\n\n".join(filter(None, [system["content"], user["content"]]))
        return [user | {"content": content}, *rest], ("system_folded",)

    @functools.cached_property
    def _keeps_system(self) -> bool:
        pieces = self._skeleton(("system", "user", "assistant"))
        return pieces is not None and "0" in pieces[1::2]

    def _render_skeleton(self, roles: tuple[str, ...]) -> list[str] | None:
        """The template's own text, alternating with the indices of the messages between; None if it refuses."""
        marked = [{"role": role, "content": MARK.format(index)} for index, role in enumerate(roles)]
        try:
            return MARKS.split(self.template.render(marked))
        except BadRow:
            # The caller goes on to render the real messages, which reports the template's reason.
            return None

    def _walk(self, messages: list[Message], tools: list[Any] | None) -> tuple[str, dict[int, Span]] | None:
        """The text and each reply's span, if the template shows every content once and at most trims it."""
        if tools or any(message.keys() - {"role", "content"} for message in messages):
            return None
        pieces = self._skeleton(tuple(message["role"] for message in messages))
        if pieces is None or sorted(map(int, pieces[1::2])) != list(range(len(messages))):
            return None
        text = self.template.render(messages)
        if not text.startswith(pieces[0]):
            return None
        at, spans = len(pieces[0]), {}
        for index, following in zip(map(int, pieces[1::2]), pieces[2::2], strict=True):
            content = messages[index]["content"]
            forms = (content, content.lstrip("\n"), content.lstrip(), content.rstrip(), content.strip())
            shown = next((form for form in forms if text.startswith(form + following, at)), None)
            if shown is None:
                return None
            end = at + len(shown)
            if messages[index]["role"] == "assistant":
                spans[index] = (at, end + self.template.stop_length(following, 0))
            at = end + len(following)
        return (text, spans) if at == len(text) else None
