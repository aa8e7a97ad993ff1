"""How far tuning has moved a model on prompts that have nothing to do with its task."""

import copy
import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from sft.data.batching.batches import Tokens, eval_batches
from sft.data.batching.packing import Packing
from sft.data.batching.split import Split
from sft.data.examples import Examples
from sft.inference.engine import Completion, Engine, Request
from sft.inference.sampling import Sampling
from sft.models.decoder import Decoder
from sft.models.kernels.attention import SPLASH_MULTIPLE
from sft.models.kernels.loss import token_divergences
from sft.process import compiler_options
from sft.rendering.renderer import Renderer
from sft.setup.run_spec import RunSpec
from sft.setup.tokens import stop_ids
from sft.sharding import Layout
from sft.training.feed import place
from sft.training.objectives.base import loss_options, predict

# Changing these, or the answers' length, changes every run's drift.
GENERAL_PROMPTS = (
    "Why is the sky blue?",
    "What is the capital of Australia?",
    "Who was Marie Curie?",
    "What is 17 times 6?",
    "Ann has 12 pears and eats 5. How many are left?",
    "Write a Python function that reverses a string.",
    "Write a short poem about rain.",
    "Tell me a story about a lost dog.",
    "How do I cook rice?",
    "Give me three tips for sleeping better.",
    "Translate into French: The train leaves at noon.",
    "¿Qué es un volcán?",
    "Correct this sentence: She don't like apples.",
    "Write a polite email asking for a day off.",
    "I feel nervous about tomorrow. Any advice?",
    "Hello! What can you help me with?",
)
ANSWER_TOKENS, SHORTEST_ROW = 32, 256
# Further digits of a divergence are float32's rounding: equal models differ by about 1e-8.
DECIMALS = 6


class GeneralPrompts:
    """`GENERAL_PROMPTS` in a run's chat template, without its system prompt."""

    def __init__(self, spec: RunSpec, renderer: Renderer) -> None:
        self._spec, self._stops = spec, stop_ids(spec, renderer)
        plain = copy.copy(renderer)
        plain.system_prompt = None
        self._prompts = [plain.prompt_ids([{"role": "user", "content": text}]) for text in GENERAL_PROMPTS]

    def answers(self, model: Decoder, numbers: Iterable[int], should_stop: Callable[[], bool]) -> dict[int, Completion]:
        """To the prompts with these numbers: greedy, and as far as each got before `should_stop`."""
        sampling, latest = Sampling(min(ANSWER_TOKENS, self._spec.config.report_max_new_tokens)), {}
        requests = [Request(number, self._prompts[number], sampling) for number in numbers]
        for grown in Engine.for_run(self._spec, model, self._stops).run(requests):
            latest |= {completion.number: completion for completion in grown}
            if should_stop():
                break
        return latest

    def drift(self, base: Decoder, tuned: Decoder, answers: Mapping[int, Completion]) -> tuple[float, list[float]]:
        """The mean KL(base ‖ tuned) over all tokens of the base model's `answers`, and over those of each.

        Ending an answer counts as one of its tokens.
        """
        sequences, layout = [], self._spec.train_layout
        for number, prompt in enumerate(self._prompts):
            answer = answers[number]
            ids = np.array([*prompt, *answer.tokens, *(self._stops[:1] if answer.finish_reason == "stop" else ())])
            sequences.append((ids, np.arange(len(ids)) >= len(prompt)))
        examples, multiple = Examples.of("general", sequences), SPLASH_MULTIPLE * layout.ways("activation_length")
        length = multiple * math.ceil(max(SHORTEST_ROW, examples.index["length"].max()) / multiple)
        hidden_states, divergences = _programs(layout)
        means = np.zeros(len(examples))
        for batch in eval_batches(Split("general", examples, Packing(length)), layout.ways("activation_batch"), -1):
            tokens = place(batch.tokens, layout)
            with layout.active(), base.precision():
                by_token = divergences(base, hidden_states(base, tokens), tuned, hidden_states(tuned, tokens), tokens)
            means[batch.examples] = batch.example_means(np.asarray(by_token))
        means = means.clip(min=0).round(DECIMALS)
        return float(np.average(means, weights=examples.index["supervised"])), means.tolist()


@functools.lru_cache(maxsize=4)
def _programs(layout: Layout) -> tuple[Any, Any]:
    """Both models run one program, so equal weights give equal hidden states."""

    def hidden_states(model: Decoder, tokens: Tokens) -> jax.Array:
        return predict(model, tokens.map(lambda x: x[0])).hidden

    def divergences(base: Decoder, base_hidden: Any, tuned: Decoder, hidden: Any, tokens: Tokens) -> jax.Array:
        factors, base_factors = tuned.output_factors(hidden), base.output_factors(base_hidden)
        return token_divergences(*factors, base_factors, tokens.weights[0], **loss_options(tuned))

    jit = functools.partial(jax.jit, compiler_options=compiler_options(layout.platform))
    return jit(hidden_states), jit(divergences, out_shardings=layout.sharding())
