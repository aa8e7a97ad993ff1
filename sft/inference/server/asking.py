"""From the body of OpenAI's chat completion request to the engine's requests."""

import functools
import logging
import secrets
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from sft.errors import UserError
from sft.inference.model import LoadedModel, PromptTooLong
from sft.inference.sampling import MOST_ALTERNATIVES
from sft.inference.sequence import Request

log = logging.getLogger(__name__)

MOST_CHOICES, MOST_STOPS = 128, 64
# These would change the answer, so each is refused unless it has a value that changes nothing.
UNSUPPORTED = {
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "min_p": (0,),
    "logit_bias": ({},),
    "response_format": ({"type": "text"},),
    "functions": ([],),
    "function_call": ("none",),
    "modalities": (["text"],),
}
BOOKKEEPING = {"user", "metadata", "store", "service_tier", "prompt_cache_key", "safety_identifier"}


class ApiError(Exception):
    """An error for the client, in OpenAI's shape."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class _Function(BaseModel):
    name: str


class _NamedTool(BaseModel):
    function: _Function


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class Body(BaseModel):
    """As in OpenAI's API, null is the same as leaving a key out."""

    model_config = ConfigDict(extra="allow")

    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    model: str | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["auto", "none", "required"] | _NamedTool | None = None
    parallel_tool_calls: bool | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    seed: int | None = None
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] | None = None
    stop: str | Annotated[list[str], Field(max_length=MOST_STOPS)] | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=MOST_ALTERNATIVES)] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None

    @classmethod
    def read(cls, content: bytes) -> "Body":
        try:
            body = cls.model_validate_json(content.removeprefix(b"\xef\xbb\xbf"))
        except ValidationError as error:
            first = error.errors()[0]
            param = str(first["loc"][0]) if first["loc"] else None
            raise ApiError(400, f"{param or 'The body'}: {first['msg']}.", param) from error
        for key, value in (body.model_extra or {}).items():
            if key in UNSUPPORTED and value not in (None, *UNSUPPORTED[key]):
                raise ApiError(400, f"{key} is not supported. Leave it out.", key, "unsupported_parameter")
        if unknown := (body.model_extra or {}).keys() - UNSUPPORTED.keys() - BOOKKEEPING:
            _warn_of_ignored(", ".join(sorted(unknown))[:200])
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        return body


@dataclass(frozen=True)
class Asked:
    """A checked request."""

    request: Request
    """For the first choice. Its tokens end with those of `opening`."""
    prompt: list[int]
    opening: str
    """The start of the reply, where `tool_choice` asks for a call."""
    most_calls: int | None

    @classmethod
    def of(cls, model: LoadedModel, body: Body) -> "Asked":
        try:
            offered = None if body.tool_choice == "none" else body.tools
            prompt = model.encode(body.messages, tools=offered, reads_files=False)
        except UserError as error:
            raise ApiError(400, str(error).removeprefix("prompt: "), "messages") from error
        opening = _forced_opening(model, body, prompt.tools or [])
        tokens = prompt.tokens + model.renderer.tokenizer.encode(opening, add_special_tokens=False)
        try:
            room = model.room_after(tokens)
        except PromptTooLong as error:
            raise ApiError(400, f"Too long: {error}", "messages", "context_length_exceeded") from error

        limit = body.max_completion_tokens or body.max_tokens
        stops = [body.stop] if isinstance(body.stop, str) else list(body.stop or ())
        if body.tool_choice == "none":
            stops.append(model.renderer.call_opening() or "")
        options = {
            "max_new_tokens": limit and min(limit, room),
            "n": body.n,
            "stop": list(filter(None, stops)),
            "logprobs": body.top_logprobs or body.logprobs,
        }
        request = model.requests(0, prompt._replace(tokens=tokens), options | _randomness(body))[0]
        return cls(request, prompt.tokens, opening, 1 if body.parallel_tool_calls is False else None)


def _randomness(body: Body) -> dict[str, Any]:
    """With no temperature a request is greedy, as in the commands, unless its other keys only make sense with draws."""
    top_p, top_k = 1 if body.top_p is None else body.top_p, max(body.top_k or 0, 0)
    asks_for_draws = top_p < 1 or top_k > 0 or (body.n or 1) > 1
    temperature = float(asks_for_draws) if body.temperature is None else body.temperature
    if not (temperature and top_p):
        return {}
    seed = secrets.randbits(32) if body.seed is None else body.seed % 2**32
    return {"temperature": temperature, "top_p": top_p, "top_k": top_k, "seed": seed}


def _forced_opening(model: LoadedModel, body: Body, tools: list[Any]) -> str:
    if body.tool_choice in (None, "auto", "none"):
        return ""
    name = body.tool_choice.function.name if isinstance(body.tool_choice, _NamedTool) else None
    names = [tool["function"]["name"] for tool in tools]
    if not names or name not in (None, *names):
        raise ApiError(400, f"tool_choice asks for {name or 'a call'}, but tools has no such tool.", "tool_choice")
    opening = model.renderer.call_opening(name)
    if opening is None:
        raise ApiError(400, "The chat template has no tool calls. Serve with chat_template_path=plain.", "tool_choice")
    return opening


@functools.lru_cache(maxsize=64)
def _warn_of_ignored(keys: str) -> None:
    log.warning("A request has keys that this server ignores: %s", keys)
