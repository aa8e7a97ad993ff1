"""A base model or a run's checkpoint, kept in memory to answer prompts."""

import contextlib
import functools
import itertools
import logging
import os
import sys
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

from sft.config.text import read_text
from sft.data.dialects.fields import RecordNotes
from sft.data.dialects.images import RecordImages
from sft.data.dialects.tools import read_tools
from sft.data.dialects.turns import read_conversation
from sft.data.prompts import prompt_tokens
from sft.errors import UserError
from sft.inference.engine import Completion, Engine, Request
from sft.inference.layout import default_mesh
from sft.inference.replies import GrowingText, Reply
from sft.inference.sampling import Sampling
from sft.models.decoder import Decoder
from sft.models.families import TOWERS
from sft.rendering.conversation import BadRow, Conversation
from sft.rendering.images import NO_TILES, Tiles
from sft.rendering.renderer import Renderer
from sft.rendering.tokenizer import load_renderer
from sft.setup.compilation import compilation_cache
from sft.setup.context import model_context
from sft.setup.resolve import resolve, revise, with_weights
from sft.setup.run_spec import RunSpec
from sft.setup.settings import Settings
from sft.setup.stages import Checkpoint
from sft.setup.tokens import stop_ids
from sft.setup.weights import open_model
from sft.sharding.hosts import join_hosts, work_alone

log = logging.getLogger(__name__)

Prompt = str | Sequence[Mapping[str, Any]]
# Without `max_new_tokens`, a reply may be twice as long as the longest that the run learned, and at least this long.
LEAST_BOUND = 1024
BOUND_WITH_NO_RUN = 4096


class PromptTooLong(UserError):
    """Whoever knows where the prompt came from adds that."""


class Encoded(NamedTuple):
    """A prompt as the model reads it."""

    tokens: list[int]
    tools: list[Any] | None
    tiles: Tiles = NO_TILES

    @classmethod
    def of(cls, renderer: Renderer, prompt: Conversation) -> "Encoded":
        tiles = {}
        return cls(prompt_tokens(renderer, prompt, tiles), prompt.tools, tiles)


def read_tools_key(given: Any) -> list[Any] | None:
    """The definitions that `tools=` gives: as objects, as JSON text, or in a JSON file."""
    is_json = isinstance(given, str) and given.lstrip().startswith(("[", "{"))
    if given and isinstance(given, str | os.PathLike) and not is_json:
        if not Path(given).expanduser().is_file():
            raise UserError(f"tools={given}: no such file. Give a JSON file of tool definitions, or that JSON itself.")
        given = read_text(Path(given).expanduser(), encoding_key=None)
    try:
        return list(read_tools(list(given) if isinstance(given, tuple) else given, RecordNotes())) or None
    except BadRow as error:
        raise UserError(f"tools: {error}") from error


def warn_of_cut(count: int, limit: int, first: str = "") -> None:
    """`first` says which of several replies was the first to be cut."""
    replies = f"{count:,} replies were" if count > 1 else "1 reply was" if first else "The reply was"
    where = f" First: {first}" if first else ""
    log.warning("%s cut off after %d tokens. A higher max_new_tokens gives more room.%s", replies, limit, where)


def warn_if_all_alike(sampling: Sampling) -> None:
    if sampling.n > 1 and not sampling.temperature:
        log.warning("At temperature=0, the n=%d replies to a prompt are all the same. Set a temperature.", sampling.n)


class LoadedModel:
    """The weights are read when they are first needed, so that a mistake in a prompt is found before that."""

    def __init__(self, settings: Settings, checkpoint: Checkpoint | None) -> None:
        if settings.config.num_processes:
            join_hosts(settings.config)
        work_alone()
        self.settings, self.checkpoint, self._has_many_calls = settings, checkpoint, False
        self._planned = resolve(settings, jax.devices(), trains=False, run=checkpoint and checkpoint.run)
        self.mesh_keys = default_mesh(self._planned)
        if self.mesh_keys:
            self._planned = revise(self._planned, self.mesh_keys)
        self.renderer = load_renderer(settings.config)

    @functools.cached_property
    def spec(self) -> RunSpec:
        return with_weights(self._planned)

    @functools.cached_property
    def decoder(self) -> Decoder:
        with compilation_cache(self.settings.config.jax_cache_dir):
            return open_model(self.spec, self.checkpoint)

    @functools.cached_property
    def engine(self) -> Engine:
        return Engine.for_run(self.spec, self.decoder, stop_ids(self.spec, self.renderer), self._has_many_calls)

    @property
    def takes_images(self) -> bool:
        return self.spec.base.published_config.get("model_type") in TOWERS

    def load(self) -> None:
        """Reads the weights now, for many calls, whose sampling values may differ."""
        self._has_many_calls = True
        _ = self.engine

    def encode(self, prompt: Prompt, system: str | None = None, tools: Any = None, reads_files: bool = True) -> Encoded:
        """Without `reads_files`, an image must be in the prompt itself, and cannot be a path."""
        if not isinstance(prompt, Iterable):
            raise UserError(f"prompt: give text or a list of messages, not a {type(prompt).__name__}.")
        turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        try:
            images = RecordImages(self.renderer.processor, folder=Path() if reads_files else None)
            return Encoded.of(self.renderer.with_system_prompt(system), images.place(read_conversation(turns, tools)))
        except BadRow as error:
            raise UserError(f"prompt: {error}") from error

    def room_after(self, tokens: Sequence[int]) -> int:
        """The longest reply that the context holds. Refuses a prompt that leaves no room for one."""
        if len(tokens) >= self.context:
            raise PromptTooLong(f"the prompt has {len(tokens):,} tokens, and the model's context is {self.context:,}.")
        return self.context - len(tokens)

    def requests(self, number: int, prompt: Encoded, options: Mapping[str, Any]) -> list[Request]:
        """One for each of the `n` replies to the prompt with this number. `options` are the user's sampling keys."""
        given = {key: value for key, value in options.items() if value is not None}
        sampling = Sampling(**{"max_new_tokens": min(self.room_after(prompt.tokens), self._reply_bound), **given})
        numbers = range(number * sampling.n, (number + 1) * sampling.n)
        return [Request(each, prompt.tokens, sampling, tools=prompt.tools, tiles=prompt.tiles) for each in numbers]

    @functools.cached_property
    def context(self) -> int:
        """A run that was trained on longer examples than the model's context may be asked as much."""
        base = self._planned.base
        published = model_context(self.settings.config, base.family.defaults | base.hf_config) or sys.maxsize
        training = self.checkpoint and self.checkpoint.run.manifest.training
        return max(published, training.max_target_length if training else 0)

    @functools.cached_property
    def _reply_bound(self) -> int:
        """Where a reply is cut if the model never stops."""
        data = self.checkpoint and self.checkpoint.run.manifest.data
        if not (data and data.longest_reply):
            return BOUND_WITH_NO_RUN
        return max(LEAST_BOUND, 2 * data.longest_reply)

    def finished(self, requests: Sequence[Request]) -> Iterator[list[Completion]]:
        """After each step of the engine, the replies that it finished."""
        texts = {x.number: GrowingText(self.renderer, x.sampling.stop) for x in requests if x.sampling.stop}
        for grown in self._steps(requests):
            checked = [texts[x.number].add(x)[1] if x.number in texts else x for x in grown]
            ended = [completion for completion in checked if completion.finish_reason]
            for completion in ended:
                self.engine.remove(completion.number)
            yield ended

    def replies(
        self, prompts: Sequence[Prompt], system: str | None, tools: Any, options: Mapping[str, Any]
    ) -> list[Reply]:
        """The `n` replies to the first prompt, then those to the second, and so on."""
        requests = []
        for number, prompt in enumerate(prompts):
            try:
                requests += self.requests(number, self.encode(prompt, system, tools), options)
            except PromptTooLong as error:
                raise UserError(f"Prompt {number + 1}: {error}") from error
        return self.answer(requests)

    def answer(self, requests: Sequence[Request]) -> list[Reply]:
        """`requests` are in the order of their numbers."""
        if not requests:
            return []
        completions, sampling = sorted(itertools.chain(*self.finished(requests))), requests[0].sampling
        warn_if_all_alike(sampling)
        if cut := [completion for completion in completions if completion.finish_reason == "length"]:
            first = f"prompt {cut[0].number // sampling.n + 1}" if len(requests) > sampling.n else ""
            warn_of_cut(len(cut), len(cut[0].tokens), first)
        return [Reply.of(self.renderer, *pair) for pair in zip(requests, completions, strict=True)]

    def stream(self, request: Request) -> Generator[str, None, None]:
        """The reply's text, in pieces as it is generated."""
        text = GrowingText(self.renderer, request.sampling.stop)
        with contextlib.closing(self._steps([request])) as steps:
            for piece, completion in map(text.add, itertools.chain.from_iterable(steps)):
                yield piece
                if completion.finish_reason == "length":
                    warn_of_cut(1, len(completion.tokens))
                if completion.finish_reason:
                    return

    def _steps(self, requests: Sequence[Request]) -> Generator[list[Completion], None, None]:
        engine = self.engine
        with compilation_cache(self.settings.config.jax_cache_dir):
            yield from engine.run(requests)
