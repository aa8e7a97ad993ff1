"""Continuous batching: requests join and leave a batch, and each step prefills prompts or adds tokens to every reply.

`batch.py` gives out the KV cache's slots, `sizes.py` fits them to the memory, and `programs.py` and `sampling.py` hold
what runs on the devices. On several hosts, each must make the same calls.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence

import jax
import numpy as np

from sft.data.batching.images import TileInput, without_tiles
from sft.inference.batch import Batch
from sft.inference.images import image_inputs
from sft.inference.layout import stationary, weights_layout
from sft.inference.programs import PADDING, Inputs, Programs, Shape, replicated, with_cast_table
from sft.inference.sampling import Row, Sampled, Sampler
from sft.inference.sequence import Completion, Request, TokenSequence
from sft.inference.sizes import Sizes, free_memory
from sft.models.cache import Cache
from sft.models.decoder import Decoder
from sft.setup.features import features_input
from sft.setup.run_spec import RunSpec
from sft.sharding import Layout

# The tokens that a list's prompts all begin with get a KV cache of their own, which all read, if they are this many.
LEAST_PREFIX = 32
# Short replies are decoded at least this many tokens at a time, where the host does not wait for each.
LEAST_DECODE_TOKENS = 4


class Engine:
    """Between requests it keeps the KV cache, so that the next turn of a chat computes only its new tokens."""

    def __init__(
        self,
        model: Decoder,
        layout: Layout,
        stop_ids: Collection[int],
        compiles_ahead: bool = False,
        features: TileInput | None = None,
    ) -> None:
        """`layout` is that of the model's weights. `compiles_ahead` is for callers whose sampling values may change."""
        self._layout, self._stop_ids = stationary(layout), stop_ids
        model = with_cast_table(model, layout)
        self._programs, self._sampler = Programs(model, self._layout), Sampler(self._layout, stop_ids, compiles_ahead)
        self._sizes = Sizes(self._programs, free_memory(model, layout))
        self._switch_length = model.spec.switch_length
        self._features = features
        self._live: dict[int, TokenSequence] = {}
        self._batch: Batch | None = None
        self._has_list = False

    @classmethod
    def for_run(
        cls, spec: RunSpec, model: Decoder, stop_ids: Collection[int], compiles_ahead: bool = False
    ) -> "Engine":
        """An engine for a job's model, wherever its weights are."""
        layout = weights_layout(spec)
        model = layout.adopt(model)
        return cls(model, layout, stop_ids, compiles_ahead, features_input(spec, model.tower, layout))

    @property
    def is_busy(self) -> bool:
        return bool(self._live)

    @property
    def most_slots(self) -> int:
        """How many short sequences the largest batch holds."""
        return self._sizes.most_slots(1)

    def add(self, request: Request) -> None:
        """The request joins the running batch as soon as that has room."""
        if request.number in self._live:
            raise ValueError(f"Request {request.number} is already live.")
        if self._has_list:
            self._batch, self._has_list = None, False  # The request may lack the list's prefix.
        self._live[request.number] = TokenSequence(request)
        if self._batch:
            self._batch.waiting.append(self._live[request.number])

    def remove(self, number: int) -> None:
        """Ends a request, and frees its slot. One that has finished is gone already."""
        sequence = self._live.pop(number, None)
        if sequence and self._batch:
            self._batch.remove(sequence)
        self._drop_finished_list()

    def run(self, requests: Iterable[Request]) -> Iterator[list[Completion]]:
        """Yields each `step` until all requests have finished. Closing the iterator removes those that are left."""
        numbers = []
        try:
            for request in requests:
                self.add(request)
                numbers.append(request.number)
            if len(numbers) > 1:
                self._batch, self._has_list = None, True
            while self.is_busy:
                yield self.step()
        finally:
            for number in numbers:
                self.remove(number)

    def step(self) -> list[Completion]:
        """Prefills or decodes, and waits for the devices once. Returns the replies that grew or finished."""
        # A step donates the cache. If it is interrupted, the live requests start a new batch from their tokens.
        batch, self._batch = self._batch or self._new_batch(), None
        batch.schedule()
        prefill = batch.next_prefill()
        fed, sampled = self._prefill(batch, *prefill) if prefill else self._decode(batch)
        completions = [self._extend(x, row, sampled) for row, x in enumerate(fed) if x and not x.uncached]
        for completion in completions:
            if completion.finish_reason:
                del self._live[completion.number]
        batch.active = {slot: x for slot, x in batch.active.items() if x.request.number in self._live}
        self._batch = batch
        self._drop_finished_list()
        return completions

    def _drop_finished_list(self) -> None:
        if self._has_list and not self._live:
            self._batch, self._has_list = None, False

    def _new_batch(self) -> Batch:
        first, *others = sequences = list(self._live.values())
        common = 0
        if self._has_list and others and max(x.greatest_length for x in sequences) <= self._switch_length:
            common = min(len(first.tokens) - 1, *(x.common_length(first) for x in others))
        prefix = first.tokens[: common if common >= LEAST_PREFIX else 0]
        batch = Batch(self._programs, self._sizes, sequences, self._has_list, len(prefix))
        batch.prefix = self._prefix_cache(first.request._replace(tokens=prefix)) if prefix else None
        return batch

    def _prefix_cache(self, request: Request) -> Cache:
        sequence, length = TokenSequence(request), len(request.tokens)
        shape = Shape(1, self._sizes.prefix_capacity(length))
        states, width = self._programs.empty(shape), self._sizes.width(length, shape.capacity)
        while sequence.uncached:
            _, states, _ = self._programs.forward(None, states, shape, self._inputs([sequence], width))
        counts = np.arange(shape.capacity, dtype=np.int32), np.array(0, np.int32), np.array([length], np.int32)
        return Cache(states, *replicated(self._layout, counts))

    def _prefill(self, batch: Batch, slots: list[int], width: int) -> tuple[list[TokenSequence | None], list[Sampled]]:
        fed = [x if x and x.uncached > 1 else None for x in map(batch.active.get, slots)]
        shape, inputs = batch.shape._replace(slots=len(slots)), self._inputs(fed, width)
        if shape == batch.shape:
            logits, batch.states, _ = self._programs.forward(batch.prefix, batch.states, shape, inputs)
        else:
            part = self._programs.take(batch.states, slots, shape)
            logits, part, _ = self._programs.forward(batch.prefix, part, shape, inputs)
            batch.states = self._programs.put(batch.states, slots, part, batch.shape)
        self._sampler.begin([self._row(sequence, 1) for sequence in fed])
        return fed, jax.device_get([self._sampler.next(logits)[0]])

    def _decode(self, batch: Batch) -> tuple[list[TokenSequence | None], list[Sampled]]:
        """Each token goes to the next forward pass on the devices, so the host only dispatches until the last."""
        fed = [batch.active.get(slot) for slot in range(batch.shape.slots)]
        # Steps after the end of the last reply are wasted, so short replies get few at a time.
        longest = max(LEAST_DECODE_TOKENS, *(len(sequence.logprobs) for sequence in batch.active.values()))
        rows = [self._row(sequence, min(longest, self._sizes.decode_tokens)) for sequence in fed]
        self._sampler.begin(rows)
        inputs, sampled = self._inputs(fed, 1), []
        for _ in range(max(row.left for row in rows)):
            logits, batch.states, inputs = self._programs.forward(batch.prefix, batch.states, batch.shape, inputs)
            chosen, ids = self._sampler.next(logits)
            inputs = inputs._replace(ids=ids)
            sampled.append(chosen)
        return fed, jax.device_get(sampled)

    def _inputs(self, sequences: Sequence[TokenSequence | None], width: int) -> Inputs:
        """Up to `width` more tokens of each sequence, which count as cached from now on."""
        spec = self._programs.spec
        if spec.two_way_images and width > 1:  # The tokens of an image must then be computed in one step.
            width = max([width, *(tile.tokens for x in sequences if x for _, tile in x.tiles)])
        ids = np.full((len(sequences), width), PADDING, np.int32)
        cached, lengths = np.zeros((2, len(sequences)), np.int32)
        for row, sequence in enumerate(sequences):
            if sequence:
                chunk = sequence.tokens[sequence.cached : sequence.chunk_end(width, spec.two_way_images)]
                ids[row, : len(chunk)], cached[row], lengths[row] = chunk, sequence.cached, len(sequence.tokens)
                sequence.cached += len(chunk)
        images = image_inputs(spec, sequences, ids, cached, self._features)
        return Inputs(*replicated(self._layout, (without_tiles(ids), cached, lengths, images)))

    def _row(self, sequence: TokenSequence | None, most_tokens: int) -> Row:
        if sequence is None:
            return Row()
        request, end = sequence.request, sequence.greatest_length
        if len(sequence.tokens) <= self._switch_length:
            end = min(end, self._switch_length + 1)
        stream = request.number if request.stream is None else request.stream
        return Row(request.sampling, stream, len(sequence.logprobs), min(most_tokens, end - len(sequence.tokens)))

    def _extend(self, sequence: TokenSequence, row: int, steps: list[Sampled]) -> Completion:
        """Adds the row's tokens to the sequence, up to where the devices took it for padding."""
        for sampled in steps:
            sequence.cached, token = len(sequence.tokens), int(sampled.tokens[row])
            if token in self._stop_ids:
                return sequence.completion("stop")._replace(stop_token=token)
            sequence.tokens.append(token)
            sequence.logprobs.append(float(sampled.logprobs[row]))
            if count := sequence.request.sampling.alternatives:
                tokens, logprobs = (x[row, :count].tolist() for x in sampled.alternatives)
                sequence.alternatives.append(list(zip(tokens, logprobs, strict=True)))
            if len(sequence.tokens) == self._switch_length + 1:
                sequence.cached = 0
            if len(sequence.tokens) == sequence.greatest_length:
                return sequence.completion("length")
            if not sequence.cached:
                break
        return sequence.completion(None)
