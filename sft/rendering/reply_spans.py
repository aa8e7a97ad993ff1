"""Finding replies that a template lays out itself: tool calls and reasoning.

A reply starts after the assistant's header. If the headers do not match the replies one to one, each reply is swapped
for a mark in turn, and starts where the two renderings part. Whatever is found is then checked to hold all of the
reply, and a conversation that fails a check is refused.
"""

import itertools
import json
import re
from os.path import commonprefix
from typing import Any

from sft.rendering.conversation import BadRow, Message, strings_in
from sft.rendering.images import IMAGE_SLOT
from sft.rendering.template import MARK, MARKS, TOKEN_LIKE, Template

Span = tuple[int, int]
THINKING = re.compile(r"\s*<think>(.*?)</think>(.*)", re.DOTALL)
# Swapping renders the conversation once for each reply, so its time grows with the square of their number.
MOST_SWAPPED_REPLIES = 200
ADVICE = "Set chat_template_path to a template that can express it: chat_template_path=plain has tools and reasoning."


class DroppedReasoning(BadRow):
    """The template has no place for the last reply's reasoning."""


def locate_by_turn(
    template: Template, messages: list[Message], tools: list[Any] | None, first_number: int, only_last: bool = False
) -> tuple[list[Message], str, dict[int, Span]]:
    """The messages in the form that the template took, their text, and the span of each reply that is found."""
    messages, text = render_as_accepted(template, messages, tools)
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    starts = _starts_by_header(template, messages, text, len(replies))
    if not starts and len(replies) > MOST_SWAPPED_REPLIES:
        raise BadRow(
            f"under this chat template, a conversation with tools or reasoning may have {MOST_SWAPPED_REPLIES} "
            f"replies, and this one has {len(replies)}. Split it."
        )
    spans, floor, closings = {}, 0, {}
    for number, index in list(enumerate(replies))[-1 if only_last else 0 :]:
        name = f"message {index + first_number} (assistant)"
        start = starts[number] if starts else _start(template, messages, tools, index, text, name)
        end = _end(template, messages, tools, index, text, start, closings if starts else {})
        is_found = floor <= start < end
        _check_reply(messages[index], text[start:end] if is_found else text, name)
        if is_found:
            spans[index], floor = (start, end), end
        elif index == replies[-1]:
            raise not_found(index + first_number)
    if not only_last:
        _check_context(template, messages, tools, text, spans, first_number)
    return messages, text, spans


def not_found(number: int) -> BadRow:
    return BadRow(f"cannot tell where the chat template puts message {number} (assistant). {ADVICE}")


def reasoning_of(message: Message) -> str:
    return _parts(message)[0]


def without_reasoning(message: Message) -> Message:
    rest = {key: value for key, value in message.items() if key != "reasoning_content"}
    inline = THINKING.fullmatch(message["content"])
    return rest | {"content": inline[2].lstrip()} if inline else rest


def shows_reasoning(message: Message, shown: str) -> bool:
    return _shows(shown, reasoning_of(message))


def render_as_accepted(template: Template, messages: list[Message], tools: Any) -> tuple[list[Message], str]:
    """The messages with their calls in the form that the template takes, and their text."""
    try:
        return _render_ids(template, messages, tools)
    except BadRow as error:
        if tools or any(message.get("tool_calls") or message["role"] == "tool" for message in messages):
            raise BadRow(f"{error} {ADVICE}") from error
        raise


def render_prompt(template: Template, messages: list[Message], tools: list[Any] | None) -> str:
    """The text that asks for the next reply. It is refused if the model would not see a tool or an earlier call."""
    calls = [call for message in messages for call in message.get("tool_calls") or []]
    if not (tools or calls):
        return template.render(messages, prompt=True)
    messages, text = render_as_accepted(template, messages, tools)
    _check_tools(template, messages, tools, text, text)
    for name in (call["function"]["name"] for call in calls):
        if not _shows(text, name):
            raise BadRow(f"the chat template drops the tool call {name}. {ADVICE}")
    return template.render(messages, tools, prompt=True)


def _render_ids(template: Template, messages: list[Message], tools: list[Any] | None) -> tuple[list[Message], str]:
    """If the template refuses the calls' ids, they become nine letters and digits, as some templates demand."""
    try:
        return _render_calls(template, messages, tools)
    except BadRow:
        given = dict.fromkeys(call["id"] for message in messages for call in message.get("tool_calls", []))
        if not given:
            raise
    short = {identifier: f"call{number:05}" for number, identifier in enumerate(given)}

    def renamed(message: Message) -> Message:
        if "tool_calls" in message:
            return message | {"tool_calls": [call | {"id": short[call["id"]]} for call in message["tool_calls"]]}
        if message.get("tool_call_id") in short:
            return message | {"tool_call_id": short[message["tool_call_id"]]}
        return message

    return _render_calls(template, list(map(renamed, messages)), tools)


def _starts_by_header(template: Template, messages: list[Message], text: str, replies: int) -> list[int] | None:
    """Where each reply starts, if the text has the assistant's header once for each. That takes linear time."""
    header = template.header.partition("<think>")[0]
    if not header.strip() or text.count(header) != replies or any(header in part for part in strings_in(messages)):
        return None
    found = [match.start() for match in re.finditer(re.escape(header), text)]
    return [at + len(template.header if text.startswith(template.header, at) else header) for at in found]


def _render_calls(template: Template, messages: list[Message], tools: list[Any] | None) -> tuple[list[Message], str]:
    """Most templates want arguments as an object. Some want JSON text, and fail or print Python's repr otherwise."""
    arguments = [call["function"]["arguments"] for message in messages for call in message.get("tool_calls", [])]
    try:
        text = template.render(messages, tools)
        if "{'" not in text or not any(value and repr(value) in text for value in arguments):
            return messages, text
    except BadRow:
        if not arguments:
            raise

    def as_text(call: dict[str, Any]) -> dict[str, Any]:
        encoded = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": encoded}}

    retry = [m | {"tool_calls": list(map(as_text, m["tool_calls"]))} if "tool_calls" in m else m for m in messages]
    try:
        return retry, template.render(retry, tools)
    except BadRow:
        # The first form is the usual one, so its error is the one that says what is wrong.
        return messages, template.render(messages, tools)


def _start(template: Template, messages: list[Message], tools: Any, index: int, text: str, name: str) -> int:
    """Where the reply starts in `text`, or the end of `text` if that cannot be told."""
    # Later turns decide how some templates show this one, so they stay. Results of the calls go with the calls.
    later = messages[index + 1 :]
    while later and later[0]["role"] == "tool":
        later = later[1:]
    if "tool_calls" in messages[index]:
        later = later[next((i for i, message in enumerate(later) if message["role"] == "user"), len(later)) :]
    swapped = [*messages[:index], {"role": "assistant", "content": MARK.format(index)}, *later]
    before, found, _ = template.render(swapped, tools).partition(MARK.format(index))
    if not found:
        raise BadRow(f"the chat template drops {name}. {ADVICE}")
    shared = len(commonprefix([before, text]))
    if shared == len(before):
        return shared
    # The renderings part before the mark: the reply opens with text of the template's own, right after the header.
    header = template.header.partition("<think>")[0]
    opening = before.rfind(header) if header.strip() else -1
    if opening >= 0 and shared >= opening + len(template.header) and before.startswith(template.header, opening):
        return opening + len(template.header)
    if opening >= 0 and shared >= opening + len(header):
        return opening + len(header)
    if not before[shared:].strip():
        return shared
    # The mark changes an earlier turn, as a final answer does in gpt-oss's template. The prompt may still lead here.
    prompt = template.render(messages[:index], tools, prompt=True)
    return len(prompt) if text.startswith(prompt) else len(text)


def _end(
    template: Template,
    messages: list[Message],
    tools: Any,
    index: int,
    text: str,
    start: int,
    closings: dict[int, set[str]],
) -> int:
    """`closings` keeps the tokens that were found to close one call or several, for later replies."""
    if not template.stop:
        # With nothing to close it, the reply is what the template writes when it is the last turn.
        alone = template.render(messages[: index + 1], tools).removesuffix(template.tail)
        return len(alone) if text.startswith(alone) else start
    stops = {template.stop.strip()}
    if calls := min(len(messages[index].get("tool_calls", [])), 2):
        if calls not in closings:
            # A call may close with a token of its own.
            alone = template.render(messages[: index + 1], tools).removesuffix(template.tail[len(template.stop) :])
            closing = TOKEN_LIKE.findall(alone[-64:])
            closings[calls] = {closing[-1]} if closing and alone.endswith(closing[-1]) else set()
        stops |= closings[calls]
    if len(stops) == 1 and index < len(messages) - 1 and template.earlier_stop.strip():
        stops.add(template.earlier_stop.strip())
    pattern = re.compile("|".join(map(re.escape, stops)))
    literal = sum(len(pattern.findall(string)) for string in strings_in(messages[index]))
    return next((match.end() for match in itertools.islice(pattern.finditer(text, start), literal, None)), start)


def _check_reply(message: Message, shown: str, name: str) -> None:
    for call in message.get("tool_calls", []):
        function = call["function"]
        arguments = (
            json.loads(function["arguments"]) if isinstance(function["arguments"], str) else function["arguments"]
        )
        if not all(_shows(shown, piece) for piece in (function["name"], *arguments, *strings_in(arguments))):
            raise BadRow(f"the chat template drops the tool call {function['name']} of {name}. {ADVICE}")
        if any(f'\\"{key}\\":' in shown and f'"{key}":' not in shown for key in arguments):
            raise BadRow(f"the chat template escapes the arguments of the tool call in {name} twice. {ADVICE}")
    if not _shows(shown, _parts(message)[1]):
        raise BadRow(f"the chat template drops or changes the content of {name}. {ADVICE}")


def _check_context(
    template: Template, messages: list[Message], tools: Any, text: str, spans: dict[int, Span], first_number: int
) -> None:
    """Everything that is not a reply must be shown, and outside the replies."""
    marked = [m if m["role"] == "assistant" else m | {"content": MARK.format(i)} for i, m in enumerate(messages)]
    present = set(map(int, MARKS.findall(template.render(marked, tools))))
    edges = [0, *(edge for span in spans.values() for edge in span), len(text)]
    gaps = [text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]
    context, gap = "\n".join(gaps), 0
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            gap += index in spans
        # The gap that should hold the message is searched first, which keeps the time linear.
        elif index not in present or not any(_shows(part, message["content"]) for part in (gaps[gap], context)):
            name = f"message {index + first_number} ({message['role']})"
            raise BadRow(f"the chat template drops or changes {name}. {ADVICE}")
    _check_tools(template, messages, tools, text, context)


def _check_tools(template: Template, messages: list[Message], tools: Any, text: str, context: str) -> None:
    """Each tool must be defined in `context`, the part of `text` that is no reply."""
    is_ignored, at = tools and text == template.render(messages), 0
    for name in (tool["function"]["name"] for tool in tools or []):
        at = max(context.find(name, at), 0)
        if is_ignored or not (context.startswith(name, at) or _shows(context, name)):
            raise BadRow(f"the chat template drops the definition of the tool {name}. {ADVICE}")


def _parts(message: Message) -> tuple[str, str]:
    """A reply's reasoning and its answer."""
    if match := THINKING.fullmatch(message["content"]):
        return match[1], match[2]
    return message.get("reasoning_content", ""), message["content"]


def _shows(text: str, piece: str) -> bool:
    if IMAGE_SLOT in piece:
        return all(_shows(text, part) for part in piece.split(IMAGE_SLOT))
    piece = piece.strip()
    return piece in text or any(json.dumps(piece, ensure_ascii=escape)[1:-1] in text for escape in (False, True))
