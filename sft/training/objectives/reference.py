"""DPO's reference log-probabilities. They are computed once, before the first update, so no second model is needed."""

import logging
import time
from collections.abc import Callable

import jax
import numpy as np
from flax import nnx

from sft.data.batching.batches import Tokens
from sft.process import compiler_options
from sft.progress import progress
from sft.sharding import Layout
from sft.training.feed import place
from sft.training.objectives.base import Model, Preparation

log = logging.getLogger(__name__)


def reference_log_probs(work: Preparation, score: Callable[[Model, Tokens], jax.Array]) -> np.ndarray:
    """For each pair, `score` of its two replies under the base model. NaN for a pair that no batch holds."""
    split, layout = work.split, work.layout
    values = np.array(work.known.get("reference", np.full((len(split.examples), 2), np.nan)), np.float32)
    is_missing, step, started = np.isnan(values[:, 0]), None, time.monotonic()
    with progress(f"Scoring the {split.name} pairs with the reference model", int(is_missing.sum())) as bar:
        for batch in work.batches:
            if not is_missing.any():
                break
            if not (is_new := is_missing[batch.examples]).any():
                continue
            step = step or forward_step(work.base(), layout, score)
            found = step(batch.tokens)
            values[batch.examples[is_new]] = found[batch.is_reply].reshape(-1, 2)[is_new]
            is_missing[batch.examples] = False
            bar.update(int(is_new.sum()))
    if step:
        log.info("The reference model scored %d %s pairs in %.1f s.", bar.n, split.name, time.monotonic() - started)
    return values


def forward_step(
    model: Model, layout: Layout, score: Callable[[Model, Tokens], jax.Array]
) -> Callable[[Tokens], np.ndarray]:
    """From a batch on the host to `score` of each microbatch. On the model's own mesh, it reads the newest weights."""
    structure, state = nnx.split(model)
    state = layout.adopt(state)

    def reference_step(state: nnx.State, tokens: Tokens) -> jax.Array:
        return jax.lax.map(lambda batch: score(nnx.merge(structure, state), batch), tokens)

    jitted = jax.jit(
        reference_step, out_shardings=layout.sharding(), compiler_options=compiler_options(layout.platform)
    )

    def step(tokens: Tokens) -> np.ndarray:
        with layout.active(), model.base.precision():
            return np.asarray(jitted(state, place(tokens, layout)))

    return step
