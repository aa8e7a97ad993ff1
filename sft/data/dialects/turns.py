"""Reading a list of turns, in any dialect, as the conversation that chat templates take.

A new spelling is an entry in one of the tables at the top.
"""

import math
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sft.data.dialects.fields import Fields, RecordNotes, plain_key
from sft.data.dialects.tools import CALL_ID_KEYS, ToolCall, read_call, read_calls, read_tools
from sft.data.dialects.values import as_content, as_flag, as_text, as_weight, is_empty
from sft.errors import did_you_mean
from sft.rendering.conversation import BadRow, Conversation, Message
from sft.rendering.images import IMAGE_SLOT, IMAGES

# OpenAI's and ShareGPT's names for the roles, and then those of other tools.
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "ipython"), "tool"),
}
MORE_ROLES = {"ai": "assistant", "tool_call": "assistant", "tool_response": "tool", "environment": "tool"}
# Keys of a turn that say how much it counts.
WEIGHT_KEYS = ("weight", "loss_weight", "loss_scale")
# Keys of a turn that say whether it is learned, and the value that means yes.
MASK_KEYS: dict[str, bool] = {
    **dict.fromkeys(("loss", "loss_mask", "step_loss_mask", "label"), True),
    **dict.fromkeys(("train", "training", "trainable", "train_on_turn"), True),
    "masked": False,
}
# What a content part holds, by its `type` or, for Gemini and Bedrock, by its key.
PARTS = {
    **dict.fromkeys(("text", "inputtext", "outputtext", "summarytext"), "text"),
    **dict.fromkeys(("image", "imageurl", "inputimage", "inlinedata"), "image"),
    **dict.fromkeys(("thinking", "reasoning", "reasoningtext", "reasoningcontent"), "reasoning"),
    **dict.fromkeys(("tooluse", "toolcall", "functioncall"), "call"),
    **dict.fromkeys(("toolresult", "functionresponse", "functioncalloutput"), "result"),
}
# gpt-oss writes one reply as several turns: its reasoning, its calls and their preamble, and its answer.
CHANNELS = ("analysis", "commentary", "final")
# The keys of a turn that is a whole exchange, as in XTuner and ms-swift.
EXCHANGES = (("input", "output"), ("human", "assistant"))
# Matching calls with their results and their text takes time that grows with the square of their number.
MOST_CALLS = 1000
LEADING_THOUGHT = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)


@dataclass
class Turn:
    """A turn while its parts are being gathered."""

    role: Any
    texts: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    images: list[Any] = field(default_factory=list)
    """For each `IMAGE_SLOT` in the texts: the image as it was given, or None if a column has it."""
    answered_call: dict[str, Any] = field(default_factory=dict)
    """For a tool's result: the `tool_call_id` and `name` that it gives."""
    weight: float | None = None
    """None if the turn has no key that says how much it counts."""
    is_fragment: bool = False
    """A call or reasoning that is written as a turn of its own, and belongs to the assistant's turn beside it."""

    def as_message(self, index: int) -> Message:
        """Checks the finished turn, which is the conversation's message at `index`."""
        if self.role not in ROLES.values():
            nearest = did_you_mean(str(self.role).strip().lower(), ROLES)
            raise BadRow(f"unknown role {self.role!r}.{nearest} Use system, user, assistant or tool.")
        message: Message = {"role": self.role, "content": "".join(self.texts)}
        if self.images:
            message[IMAGES] = self.images
        if self.calls:
            if self.role != "assistant":
                raise BadRow("only an assistant makes tool calls.")
            # Some templates demand ids of nine characters.
            message["tool_calls"] = [call.as_dict(f"c{index:04}x{n:03}") for n, call in enumerate(self.calls)]
        elif self.role == "assistant" and self.weight != 0 and not message["content"].strip():
            raise BadRow("the assistant's content is empty.")
        reasoning = "\n\n".join(self.reasoning)
        if self.role == "assistant" and reasoning:
            message["reasoning_content"] = reasoning
        return message | {key: as_text(value, key) for key, value in self.answered_call.items() if value}


class TurnKey(NamedTuple):
    role: Any
    text: str


def read_conversation(turns: list[Any], tools: Any = None, notes: RecordNotes | None = None) -> Conversation:
    """The checked conversation. Its tools include those that a turn defines. Unused keys are added to `notes`."""
    notes = notes or RecordNotes()
    definitions = list(read_tools(tools, notes))
    gathered: list[Turn] = []
    for number, given in enumerate(turns, 1):
        try:
            for turn in _turns(given, definitions, notes):
                _append(gathered, turn)
        except BadRow as error:
            raise BadRow(f"message {number}: {error}") from error
    if any(len(turn.calls) > MOST_CALLS for turn in gathered):
        raise BadRow(f"a reply has more than the limit of {MOST_CALLS:,} tool calls.")
    weights = {index: turn.weight for index, turn in enumerate(gathered) if turn.weight not in (None, 1)}
    return Conversation(_messages(gathered), definitions or None, weights=weights)


def turn_key(given: Any) -> TurnKey:
    """Equal for two spellings of one turn, and whatever the space between its words."""
    turns = _turns(given, [], RecordNotes())
    calls = [f"{call.name}({call.arguments})" for turn in turns for call in turn.calls]
    text = "".join(text for turn in turns for text in turn.texts)
    return TurnKey(str(turns[-1].role), " ".join([*text.split(), *calls]))


def role_of(turn: Any) -> str | None:
    """The standard role of a turn as it was given. None if it has no known role."""
    if not isinstance(turn, dict):
        return None
    fields = Fields(turn, "turn", RecordNotes())
    role, kind = fields.take("role", "from"), fields.take("type")
    if role is None and (part := PARTS.get(plain_key(kind), "text")) != "text":
        return "tool" if part == "result" else "assistant"
    return _standard_role(role or kind)


def _standard_role(role: Any) -> str | None:
    name = str(role).strip().lower()
    return MORE_ROLES.get(name) or ROLES.get(name)


def _messages(turns: list[Turn]) -> list[Message]:
    messages, unanswered = [], []
    for index, turn in enumerate(turns):
        try:
            message = turn.as_message(index)
        except BadRow as error:
            raise BadRow(f"message {index + 1}: {error}") from error
        if "tool_calls" in message:
            unanswered = list(message["tool_calls"])
        elif message["role"] == "tool" and unanswered:
            # Some templates pair a result with its call by id or name, which ShareGPT leaves implicit.
            call = next((call for call in unanswered if call["id"] == message.get("tool_call_id")), unanswered[0])
            unanswered.remove(call)
            message = {"tool_call_id": call["id"], "name": call["function"]["name"]} | message
        messages.append(message)
    return messages


def _append(turns: list[Turn], turn: Turn) -> None:
    """Adds a turn, or joins it to the last one if either is a fragment of the same reply."""
    last = turns[-1] if turns and turns[-1].role == turn.role == "assistant" else None
    if last is None or not (turn.is_fragment or (last.is_fragment and not last.calls and not last.texts)):
        turns.append(turn)
        return
    # Reasoning with no weight of its own counts as its answer does.
    parts = [part for part in (last, turn) if part.texts or part.calls or part.weight is not None]
    if len({1 if part.weight is None else part.weight for part in parts}) > 1:
        raise BadRow("the reasoning, the text and the calls of one reply are masked or weighted differently.")
    last.weight = parts[0].weight if parts else None
    last.is_fragment &= turn.is_fragment
    last.texts += turn.texts
    last.reasoning += turn.reasoning
    last.calls += turn.calls
    last.images += turn.images


def _turns(given: Any, tools: list[Any], notes: RecordNotes) -> list[Turn]:
    """Usually one turn. Tool results inside a user's turn, and whole exchanges, make several."""
    is_plain = isinstance(given, dict) and len(given) == 2 and isinstance(given.get("content"), str)
    if is_plain and given.get("role") in ("system", "user", "assistant"):
        return [Turn(given["role"], [given["content"]])]
    with Fields(given, "turn", notes) as fields:
        role, kind = fields.take("role", "from"), fields.take("type")
        tools += read_tools(fields.take("tools", "functions"), notes)
        if role is None and PARTS.get(plain_key(kind), "text") != "text":
            turns = [Turn("assistant", is_fragment=True)]  # An item of OpenAI's Responses API.
            _add_part(turns, PARTS[plain_key(kind)], fields)
            turns = turns[:-1] or turns  # A tool's result needs no assistant's turn after it.
        elif role is None and kind is None and (exchanges := [keys for keys in EXCHANGES if fields.has(keys[1])]):
            pairs = zip(("system", "user", "assistant"), ("system", *exchanges[0]), strict=True)
            texts = [(speaker, as_content(fields.take(key), key)) for speaker, key in pairs]
            turns = [Turn(speaker, [text]) for speaker, text in texts if text or speaker != "system"]
        elif (role := role or kind) is None:
            raise BadRow(f"no role among the keys {fields.keys}.")
        else:
            turns = _turns_with_role(role, fields)
            _read_images(turns[-1], fields)
            _read_channel(turns[-1], fields)
            if kind not in (None, "message", role):
                notes.unused.add(("turn", "type"))
        _read_mask(turns[-1], fields)
        return turns


def _turns_with_role(role: Any, fields: Fields) -> list[Turn]:
    name = str(role).strip().lower()
    turn = Turn(_standard_role(role) or role, is_fragment=name == "tool_call")
    turns, content = [turn], fields.take("content", "value", "parts")
    calls = fields.take("tool_calls", "function_call", "function_calls")
    if name in ("function_call", "tool_call") and not is_empty(content) and is_empty(calls):
        calls, content = content, ""
        if isinstance(calls, str) and (thought := LEADING_THOUGHT.match(calls)):
            turn.reasoning, calls = [thought[1].strip("\n")], calls[thought.end() :]
    turn.calls = read_calls(calls, fields.notes)
    if not is_empty(reasoning := fields.take("reasoning_content", "reasoning", "thinking")):
        if turn.role != "assistant":
            raise BadRow("only an assistant's turn has reasoning.")
        turn.reasoning.append(as_text(reasoning, "reasoning"))
    if content is None and not turn.calls and not turn.reasoning:
        raise BadRow(f"no content among the keys {fields.keys}.")
    if turn.role == "tool":
        turn.answered_call = {"tool_call_id": fields.take(*CALL_ID_KEYS), "name": fields.take("name")}
    if not isinstance(content, list) or (turn.role == "tool" and not _is_parts(content)):
        turn.texts = [as_content(content, "content")]
        return turns
    for part in content:
        with Fields(part, "content part", fields.notes) as inner:
            given = inner.take("type") or next((key for key in PARTS if inner.has(key)), inner.keys)
            if (kind := PARTS.get(plain_key(given))) is None:
                raise BadRow(
                    f"a content part of type {given} cannot be trained on; only text, images, reasoning and tools can."
                )
            _add_part(turns, kind, inner)
    if turn.reasoning and turn.role != "assistant":
        raise BadRow("only an assistant's turn has reasoning.")
    holds_only_results = len(turns) > 1 and not (turn.texts or turn.calls)
    return turns[:-1] if holds_only_results else turns


def _read_images(turn: Turn, fields: Fields) -> None:
    """A turn's own list of images, as Ollama takes it. Those that its text has no place for come first."""
    if is_empty(given := fields.take(IMAGES)):
        return
    turn.images = (given if isinstance(given, list) else [given]) + turn.images
    turn.texts.insert(0, IMAGE_SLOT * (len(turn.images) - "".join(turn.texts).count(IMAGE_SLOT)))


def _read_channel(turn: Turn, fields: Fields) -> None:
    """Makes the text of one of gpt-oss's turns reasoning, or the arguments of a call to its recipient."""
    channel = fields.take("channel")
    if is_empty(channel):
        return
    if str(channel).strip().lower() not in CHANNELS:
        fields.notes.unused.add(("turn", "channel"))
        return
    recipient, text = fields.take("recipient", "to"), "".join(turn.texts)
    fields.take("content_type")
    if turn.role == "tool" and isinstance(name := turn.answered_call["name"], str):
        turn.answered_call["name"] = name.removeprefix("functions.")
    elif turn.role == "assistant" and recipient not in (None, "", "all"):
        call = {"name": as_text(recipient, "recipient").removeprefix("functions."), "arguments": text}
        turn.calls, turn.texts, turn.is_fragment = turn.calls + read_calls(call, fields.notes), [], True
    elif turn.role == "assistant" and channel.strip().lower() == "analysis":
        turn.reasoning += [text] if text.strip() else []
        turn.texts, turn.is_fragment = [], True


def _add_part(turns: list[Turn], kind: str, part: Fields) -> None:
    """Adds a part to the last of `turns`, or puts a tool's result before it."""
    turn, nested = turns[-1], part.take(*(key for key in PARTS if PARTS[key] == kind), "value")
    if kind == "text":
        if nested is None:
            raise BadRow(f"a text part has no text among the keys {part.keys}.")
        texts = turn.reasoning if part.take("thought") else turn.texts
        texts.append(as_text(nested, "text"))
    elif kind == "image":
        source = part.take("url", "path", "base64", "bytes", "source") if is_empty(nested) else nested
        turn.images.append(None if is_empty(source) else source)
        turn.texts.append(IMAGE_SLOT)
        part.take("detail")
    elif kind == "reasoning":
        turn.reasoning.append(_text(nested or part.take("text", "content") or part.take("summary"), part.notes))
    elif kind == "call":
        turn.calls += read_calls(nested, part.notes) if nested else [read_call(part)]
    elif nested is None:
        turns.insert(-1, _result(part))
    else:
        with Fields(nested, "tool result", part.notes) as result:
            turns.insert(-1, _result(result))


def _result(fields: Fields) -> Turn:
    content = fields.take("content", "response", "output")
    call = {"tool_call_id": fields.take(*CALL_ID_KEYS) or fields.take("id"), "name": fields.take("name")}
    text = _text(content, fields.notes) if _is_parts(content) else as_content(content, "content")
    return Turn("tool", [text], answered_call=call)


def _is_parts(content: Any) -> bool:
    """Whether a tool's result is a list of content parts, and not data that happens to be a list."""

    def is_part(item: Any) -> bool:
        keys = set(map(plain_key, item)) if isinstance(item, dict) else set()
        is_typed = "type" in keys and re.fullmatch(
            r"(input_|output_)?(text|image|image_url|audio)", str(item.get("type"))
        )
        return bool(is_typed or keys & {"functionresponse", "toolresult"} or keys in ({"text"}, {"json"}, {"image"}))

    return isinstance(content, list) and any(map(is_part, content))


def _text(value: Any, notes: RecordNotes) -> str:
    """The text in nested parts, as tool results and reasoning have them."""
    if isinstance(value, list):
        return "".join(_text(item, notes) for item in value)
    if not isinstance(value, dict):
        return as_text(value, "text")
    with Fields(value, "content part", notes) as part:
        kind, data, text = part.take("type"), part.take("json"), part.take("text", "value", "reasoning_text")
        if data is None and text is None:
            raise BadRow(f"a content part of type {kind or part.keys} cannot be trained on.")
        return _text(text, notes) if data is None else as_content(data, "json")


def _read_mask(turn: Turn, fields: Fields) -> None:
    weights = []
    for key in [key for key in WEIGHT_KEYS if fields.has(key)]:
        weights.append(as_weight(fields.take(key), key))
        if turn.role != "assistant" and weights[-1]:
            fields.notes.unused.add(("turn", f"{key} (only replies have one)"))
    for key in [key for key in MASK_KEYS if fields.has(key)]:
        value = fields.take(key)
        flag = as_flag(value)
        if flag is None:
            raise BadRow(f"{key} must be 0 or 1, not {value!r}. The key weight takes any number from 0 up.")
        weights.append(float(flag == MASK_KEYS[key]))
        if turn.role != "assistant" and weights[-1]:
            raise BadRow(f"{key} asks to learn a {turn.role} turn. Remove it, and see sft_train_on_completion_only.")
    if weights and turn.role == "assistant":
        turn.weight = math.prod(weights)
    fields.take(*WEIGHT_KEYS, *MASK_KEYS)  # Mask keys that are null say nothing, and are not counted as unused.
