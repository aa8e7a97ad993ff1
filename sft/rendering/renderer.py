"""Finding the assistant's words in a rendered conversation, for any chat template.

The conversation is rendered once as it is and once with marks in place of its contents. The marks show what the
template itself writes between the contents, so the real text is walked from piece to piece and never searched.
"""

import copy
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from os.path import commonprefix
from typing import Any

import numpy as np

from sft.hf.processors.base import ImageProcessor
from sft.rendering import markup
from sft.rendering.calls import TEXT_ARGUMENTS
from sft.rendering.conversation import IS_TEMPLATED, BadRow, Conversation, Message
from sft.rendering.generation_prompt import follow_prompt
from sft.rendering.images import FIRST_TILE_ID, Tile, images_in, with_tile_ids
from sft.rendering.parse import ReplyParser
from sft.rendering.reply_spans import (
    ADVICE,
    DroppedReasoning,
    Span,
    locate_by_turn,
    not_found,
    render_prompt,
    shows_reasoning,
)
from sft.rendering.template import MARK, MARKS, TOKEN_LIKE, Template
from sft.rendering.template_text import with_flat_contents, with_generation_prompt, with_system_prompt

EARLIER_REASONING = "earlier_reasoning"
MOST_CHARACTER_TOKENS = 4
# Enough of a prompt to hold the markup that opens a think block.
PROMPT_END_TOKENS = 32


@dataclass(frozen=True)
class Rendered:
    text: str
    spans: list[Span]
    """The supervised characters: each reply and the token that ends it."""
    notes: tuple[str, ...] = ()
    """What was done to the conversation on the way; keys of `audit.NOTES`."""
    prompt_end: int = 0
    """Where the generation prompt for the last reply ends."""
    replies: Mapping[int, Span] = field(default_factory=dict)
    """The span of each reply that was located, supervised or not, by its index in the conversation."""
    is_as_served: bool = False
    """Whether every reply is known to stand as it would if it were the last. See `branches.py`."""


class Renderer:
    def __init__(
        self,
        tokenizer: Any,
        system_prompt: str | None = None,
        processor: Callable[[], ImageProcessor | None] = lambda: None,
    ) -> None:
        """`processor` gives the model's, or None if it takes no images. Text never calls it."""
        self.system_prompt, self.processor = system_prompt, processor
        self.tokenizer, self.template = tokenizer, Template(tokenizer, processor)
        if not self.template.header and self.template.gap.strip():
            # The template ignores `add_generation_prompt`. It is given the missing header, which the export keeps.
            tokenizer.chat_template = with_generation_prompt(tokenizer.chat_template, self.template.gap)
            self.template = Template(tokenizer, processor)
        self._skeleton = functools.lru_cache(maxsize=256)(self._render_skeleton)
        self._follows_prompt = functools.lru_cache(maxsize=256)(self._skeleton_follows_prompt)
        self._keeps_replies = functools.lru_cache(maxsize=256)(self._skeleton_keeps_replies)
        self._parser, self._call_stop = functools.cache(self._learn_parser), functools.cache(self._find_call_stop)

    def with_system_prompt(self, system: str | None) -> "Renderer":
        """None keeps this one's, and empty text gives none."""
        renderer = copy.copy(self)
        renderer.system_prompt = self.system_prompt if system is None else system or None
        return renderer

    def render(self, conversation: Conversation, *, only_last: bool = False, may_branch: bool = False) -> Rendered:
        """With `only_last`, earlier turns are neither located nor checked, which is faster.

        With `may_branch`, an earlier reply that cannot be located is left for `branches.py`, and is no error.
        """
        if conversation.messages[0].get(IS_TEMPLATED):
            return self._render_templated(conversation)
        messages, notes = self._fold_system(self.with_system(conversation.messages))
        # Adding or folding a system turn moves the indices of the messages.
        shift = len(conversation.messages) - len(messages)
        tools, prompt_end = conversation.tools, 0
        messages = list(map(self._without_stop, messages))
        if walked := self._walk(messages, tools):
            text, spans = walked
        else:
            messages, text, spans = locate_by_turn(self.template, messages, tools, 1 + shift, only_last)
        last, roles = max(spans, default=0), tuple(message["role"] for message in messages)
        if only_last:
            spans = {last: spans[last]}
        if last > 0:  # A reply that opens the conversation has no prompt.
            if not (walked and self._follows_prompt(roles, last)):
                prompt = self.template.render(messages[:last], tools, prompt=True)
                text = follow_prompt(self.template, prompt, messages[last], text, spans)
            prompt_end = spans[last][0]
        learned = [index - shift for index in conversation.replies if conversation.weight_of(index)]
        is_as_served = learned == [len(messages) - 1] or bool(walked and self._keeps_replies(roles))
        if missing := [index for index in learned if index not in spans]:
            if not (only_last or may_branch):
                raise not_found(missing[0] + 1 + shift)
            learned, is_as_served = [index for index in learned if index in spans], False
        if dropped := [i for i in learned if not shows_reasoning(messages[i], text[slice(*spans[i])])]:
            if len(messages) - 1 in dropped:
                name = f"message {last + 1 + shift} (assistant)"
                raise DroppedReasoning(f"the chat template drops the reasoning of {name}. {ADVICE}")
            notes += (EARLIER_REASONING,)
        if spans and not self.template.stop:
            eos = self.tokenizer.eos_token
            start, end = spans[last]
            text, spans[last] = text[:end] + eos + text[end:], (start, end + len(eos))
        replies = {index + shift: span for index, span in spans.items()}
        return Rendered(text, [spans[index] for index in learned], notes, prompt_end, replies, is_as_served)

    def prompt(self, messages: list[Message], tools: list[Any] | None = None) -> str:
        """The text that asks for the next reply, as training showed it."""
        if messages and messages[0].get(IS_TEMPLATED):
            return self._templated_prompt(messages[0]["content"])
        return render_prompt(self.template, self._fold_system(self.with_system(messages))[0], tools)

    def prompt_ids(
        self, messages: list[Message], tools: list[Any] | None = None, tiles: dict[int, Tile] | None = None
    ) -> list[int]:
        """`tiles` gains those of the images. A caller that gives none takes no images."""
        ids = self.tokenizer(self.prompt(messages, tools), add_special_tokens=False, verbose=False)["input_ids"]
        if not ((images := images_in(messages)) and (processor := self.processor())):
            return ids
        if tiles is None:
            raise BadRow("it has an image, and this job takes only text.")
        return with_tile_ids(np.array(ids), np.zeros(len(ids)), images, processor, tiles)[0].tolist()

    def served_template(self, takes_images: bool = False) -> Any:
        """The template for an export, which adds the run's system prompt to a conversation that has none."""
        template = self.tokenizer.chat_template
        if self.system_prompt:
            template = with_system_prompt(
                template, self.system_prompt, not self.keeps_system, self.template.needs_parts
            )
        if takes_images and not self.template.shows_images and (processor := self.processor()):
            return with_flat_contents(template, processor.template_text)
        return template

    def decode(self, ids: list[int]) -> str:
        """A tile of an image reads as one soft token."""
        if max(ids, default=0) >= FIRST_TILE_ID and (processor := self.processor()):
            kept = [
                token for before, token in itertools.pairwise([0, *ids]) if token != before or token < FIRST_TILE_ID
            ]
            ids = [processor.soft_token if token >= FIRST_TILE_ID else token for token in kept]
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def parse(
        self,
        tokens: Sequence[int],
        *,
        tools: Sequence[Any] | None = None,
        finished: bool = True,
        prompt: Sequence[int] = (),
    ) -> Message:
        """A reply as a message with `content`, `reasoning_content` and `tool_calls`.

        `tools` give the types of arguments that a template writes with no quotes. `prompt` tells whether the reply
        starts inside a think block. Until a reply is `finished`, the two texts only grow, and calls are listed whole.
        """
        tokens = list(tokens)
        text = self.decode(tokens)
        for _ in range(0 if finished else MOST_CHARACTER_TOKENS):
            if text.endswith("\ufffd"):  # Half of a character.
                tokens.pop()
                text = self.decode(tokens)
        return self.parse_text(text, tools=tools, finished=finished, prompt=prompt)

    def parse_text(
        self, text: str, *, tools: Sequence[Any] | None = None, finished: bool = True, prompt: Sequence[int] = ()
    ) -> Message:
        """As `parse`, for a reply that is already decoded."""
        prompt_end = self.decode(list(prompt[-PROMPT_END_TOKENS:])) if len(prompt) else self.template.header
        return self._parser().parse(text, prompt_end, tools, finished)

    def call_opening(self, name: str | None = None) -> str | None:
        """The text with which a reply starts a call, of any tool or of this one. None if the template has no calls."""
        calls = [(name or "a", {}), (name or "b", TEXT_ARGUMENTS)]
        texts = [self._shown(markup.reply(calls=[call])) for call in calls]
        return commonprefix([text for text in texts if text]) if all(texts) else None

    def stop_ids(self) -> list[int]:
        """The tokens that end a turn or a turn with calls, where that is one token, and the tokenizer's end of text."""
        added = self.tokenizer.get_added_vocab()
        stops = (self.template.stop, self._call_stop())
        ends = [token for stop in stops for text, token in added.items() if text.strip() and stop.endswith(text)]
        return [token for token in (*ends, self.tokenizer.eos_token_id) if token is not None]

    def _render_templated(self, conversation: Conversation) -> Rendered:
        """A prompt that is in the template already, and its one reply."""
        asked, reply = conversation.messages
        prompt = self._templated_prompt(asked["content"])
        text = prompt + self._without_stop(reply)["content"] + (self.template.stop or self.tokenizer.eos_token)
        span, notes = (len(prompt), len(text)), ("no_system_prompt",) if self.system_prompt else ()
        return Rendered(text, [span] if conversation.weight_of(1) else [], notes, len(prompt), {1: span}, True)

    def _templated_prompt(self, text: str) -> str:
        """Data is often saved without the template's BOS, for the tokenizer to add."""
        bos = self.tokenizer.bos_token or ""
        is_needed = (self._skeleton(("user", "assistant")) or [""])[0].startswith(bos)
        return bos + text.removeprefix(bos) if is_needed else text

    def _learn_parser(self) -> ReplyParser:
        stops = [self.template.stop or self.tokenizer.eos_token, self._call_stop(), self.tokenizer.eos_token or ""]

        def show(reply: Message) -> str | None:
            text = self._shown(reply)
            return text and next((text.removesuffix(stop) for stop in stops if stop and text.endswith(stop)), text)

        return ReplyParser(show, self.template.header, stops)

    def _find_call_stop(self) -> str:
        """The token that ends a turn with calls, if the template has one of its own for that."""
        call = (markup.NAME, TEXT_ARGUMENTS)
        one, two = (self._shown(markup.reply(calls=[call] * count)) or "" for count in (1, 2))
        last = TOKEN_LIKE.findall(one)[-1:]
        is_own = last and not one.endswith(self.template.stop or self.tokenizer.eos_token) and two.count(last[0]) < 2
        return last[0] if is_own else ""

    def _shown(self, reply: Message) -> str | None:
        """What training teaches for a reply to one question. None if the template cannot express it."""
        try:
            rendered = self.render(Conversation([{"role": "user", "content": MARK.format(0)}, reply]))
        except BadRow:
            return None
        return rendered.text[slice(*rendered.spans[-1])]

    def with_system(self, messages: list[Message]) -> list[Message]:
        if not self.system_prompt or (messages and messages[0]["role"] == "system"):
            return messages
        return [{"role": "system", "content": self.system_prompt}, *messages]

    def _without_stop(self, message: Message) -> Message:
        """A reply that spells out its own end-of-turn token would be taught to stop twice."""
        stop = self.template.stop.strip() or self.tokenizer.eos_token
        if message["role"] == "assistant" and message["content"].rstrip().endswith(stop):
            return message | {"content": message["content"].rstrip().removesuffix(stop)}
        return message

    def _skeleton_follows_prompt(self, roles: tuple[str, ...], last: int) -> bool:
        """Whether, for plain turns with these roles, the reply at `last` comes right after its generation prompt."""
        marked = [{"role": role, "content": MARK.format(index)} for index, role in enumerate(roles)]
        return self.template.render(marked).startswith(
            self.template.render(marked[:last], prompt=True) + MARK.format(last)
        )

    def _skeleton_keeps_replies(self, roles: tuple[str, ...]) -> bool:
        """Whether, for plain turns with these roles, a later turn leaves a reply and its prompt as they were."""
        marked = [{"role": role, "content": MARK.format(index)} for index, role in enumerate(roles)]
        text, stop = self.template.render(marked), self.template.stop
        replies = [index for index, role in enumerate(roles) if role == "assistant" and index > 0][-2:]
        served = (self.template.render(marked[:index], prompt=True) + MARK.format(index) + stop for index in replies)
        return bool(stop) and all(map(text.startswith, served))

    def _fold_system(self, messages: list[Message]) -> tuple[list[Message], tuple[str, ...]]:
        roles = tuple(message["role"] for message in messages)
        if roles[:2] != ("system", "user") or self.keeps_system:
            return messages, ()
        system, user, *rest = messages
        content = "\n\n".join(filter(None, [system["content"], user["content"]]))
        return [user | {"content": content}, *rest], ("system_folded",)

    @functools.cached_property
    def keeps_system(self) -> bool:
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
