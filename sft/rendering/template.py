"""Rendering with a chat template, and what probing it reveals about its turns."""

import datetime
import functools
import logging
import re
from collections.abc import Callable
from os.path import commonprefix
from typing import Any

import jinja2

from sft.errors import UserError
from sft.hf.processors.base import ImageProcessor
from sft.rendering.conversation import BadRow, Message
from sft.rendering.images import IMAGE_SLOT, IMAGES, as_parts, images_in, with_image_text

log = logging.getLogger(__name__)

# Stands in for a message's content. It survives trimming, escaping and JSON.
MARK = "zqMARK{}qz"
MARKS = re.compile(MARK.format(r"(\d+)"))
# Looks like a control token, whether or not this tokenizer has it.
TOKEN_LIKE = re.compile(r"<[^\s<>]+>|\[[A-Z_/]+\]")
# Some templates print today's date. A fixed one gives the same tokens whenever a run is resumed.
TEMPLATE_DATE = datetime.datetime(2025, 1, 1)
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "thought")


class Template:
    def __init__(self, tokenizer: Any, processor: Callable[[], ImageProcessor | None] = lambda: None) -> None:
        """`processor` is called only for a conversation with images."""
        self.tokenizer, self._processor = tokenizer, processor
        self.needs_parts = False
        """Whether it shows a content only if that is a list of typed parts."""
        added = sorted((token for token in tokenizer.get_added_vocab() if token.strip()), key=len, reverse=True)
        self._added = set(added)
        self._control = re.compile(r"\s*(" + "|".join([*map(re.escape, added), TOKEN_LIKE.pattern]) + ")")
        turns = [{"role": role, "content": MARK.format(i)} for i, role in enumerate(["user", "assistant"] * 2)]
        self.needs_parts = not self._shows(turns) and self._shows(list(map(as_parts, turns)))
        try:
            text = self.render(turns)
        except BadRow as error:
            raise UserError(f"Even on a plain conversation, {error} Set chat_template_path to another.") from error
        if MARKS.findall(text) != ["0", "1", "2", "3"]:
            raise UserError("The chat template does not show each plain text turn once. Set chat_template_path.")
        between, self.tail = MARKS.split(text)[4::4]
        self.stop = self._find_stop(between, self.tail)
        """What ends an assistant's turn; empty if the template has nothing that does."""
        self.earlier_stop = between[: self.stop_length(between, 0)]
        """What ends it once another turn follows. Usually that is `stop` too."""

    def render(self, messages: list[Message], tools: list[Any] | None = None, prompt: bool = False) -> str:
        if any("reasoning_content" in message for message in messages) and (key := self.reasoning_key):
            messages = [m | {key: m["reasoning_content"]} if "reasoning_content" in m else m for m in messages]
        return self._apply(messages, tools, prompt)

    @functools.cached_property
    def reasoning_key(self) -> str | None:
        """The key of a message under which the template reads reasoning. None if it shows none beside an answer."""
        question, answer = {"role": "user", "content": MARK.format(0)}, {"role": "assistant", "content": MARK.format(1)}
        for key in REASONING_KEYS:
            if MARK.format(2) in self._apply([question, answer | {key: MARK.format(2)}]):
                return key
        return None

    @functools.cached_property
    def shows_images(self) -> bool:
        """Whether it writes the model's placeholder for an image part."""
        processor, parts = self._processor(), [{"type": "image"}, {"type": "text", "text": MARK.format(0)}]
        return bool(processor) and self._shows([{"role": "user", "content": parts}], processor.placeholder)

    def _shows(self, messages: list[Message], piece: str = MARK.format(0)) -> bool:
        try:
            return piece in self._call(messages, None, False)
        except BadRow:
            return False  # The caller takes another form of the messages, or reports the template's reason.

    def _apply(self, messages: list[Message], tools: list[Any] | None = None, prompt: bool = False) -> str:
        images = images_in(messages)
        if not (images and (processor := self._processor())):
            return self._call(list(map(as_parts, messages)) if self.needs_parts else messages, tools, prompt)

        def with_placeholders(message: Message) -> Message:
            if IMAGES in message and not self.shows_images:
                message = message | {"content": message["content"].replace(IMAGE_SLOT, processor.template_text)}
            return as_parts(message) if self.needs_parts or (IMAGES in message and self.shows_images) else message

        return with_image_text(self._call(list(map(with_placeholders, messages)), tools, prompt), images, processor)

    def _call(self, messages: list[Message], tools: list[Any] | None, prompt: bool) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                messages, tools=tools, add_generation_prompt=prompt, tokenize=False, strftime_now=TEMPLATE_DATE.strftime
            )
        except (jinja2.TemplateError, TypeError, ValueError, AttributeError, LookupError) as error:
            raise BadRow(f"the chat template failed: {str(error).rstrip('.')}.") from error

    @functools.cached_property
    def header(self) -> str:
        """What the template adds to ask for a reply."""
        turns = [{"role": "user", "content": MARK.format(0)}]
        without, asking = (self.render(turns, prompt=prompt) for prompt in (False, True))
        return asking[len(commonprefix([without, asking])) :]

    @functools.cached_property
    def gap(self) -> str:
        """What the template writes between its generation prompt and a plain reply. Usually nothing."""
        turns = [{"role": role, "content": MARK.format(i)} for i, role in enumerate(["user", "assistant"])]
        prompt, before = self.render(turns[:1], prompt=True), self.render(turns).partition(MARK.format(1))[0]
        return before[len(prompt) :] if before.startswith(prompt) else ""

    def stop_length(self, text: str, at: int) -> int:
        """How many characters, from the end of a reply at `at`, end its turn."""
        if not self.stop or text.startswith(self.stop, at):
            return len(self.stop)
        match = self._control.match(text, at)
        return match.end() - at if match else 0

    def _find_stop(self, between: str, tail: str) -> str:
        eos = self.tokenizer.eos_token
        shared = commonprefix([between, tail])
        match = self._control.match(tail)
        stop = match[0] if match else ""
        if eos and eos in shared and not shared[len(stop) : shared.index(eos)][:1].isspace():
            # The reply closes with other marks first, and generation stops only at the last of them.
            stop = shared[: shared.index(eos) + len(eos)]
        elif match and match[1] not in self._added:
            log.warning(
                "The chat template ends a turn with %s, which this tokenizer has no token for. The model will learn to "
                "spell it out, so serve it with that stop string.",
                match[1],
            )
        if not stop and not eos:
            raise UserError("Neither the chat template nor the tokenizer has a token to stop on. Set tokenizer_path.")
        return stop
