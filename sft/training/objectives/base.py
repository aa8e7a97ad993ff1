"""The interface of an objective. Accumulation, eval, timing and logging are the same for every objective."""

import abc
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from sft.data.batching.batches import Batch, Tokens
from sft.data.batching.split import Split
from sft.models.decoder import RESIDUAL_AXES, Decoder, Forward
from sft.models.kernels.loss import chunk_size, token_log_probs
from sft.models.kernels.matmul import uses_blas
from sft.models.tower import ImageInputs
from sft.sharding import Layout, constrain

# The one sum that is not a scalar: the layers' `ExpertLoad`. It becomes the moe/* metrics.
EXPERT_LOADS = "expert_loads"

# Results that are not summed, and give each example's loss: the targets' log-probabilities, [batch, length], or the
# losses of each row's pairs, [batch, length // 2]. An objective need not give either.
LOG_PROBS, PAIR_LOSSES = "target_log_probs", "pair_losses"
# An eval step may also give the greedy token in each target's place, and how far its logit is above the next.
GREEDY, LEADS = "greedy_tokens", "greedy_leads"
UNSUMMED = (LOG_PROBS, PAIR_LOSSES, GREEDY, LEADS)

Metrics = dict[str, jax.Array]


class Model(Protocol):
    """The model as a step sees it: a `TunixMaxTextAdapter`."""

    base: Decoder
    teacher: Decoder | None

    def forward(
        self,
        input_tokens: Any,
        positions: Any,
        segment_ids: Any,
        subtree_ends: Any = None,
        copies: Any = None,
        needed: Any = None,
        images: Any = None,
    ) -> Forward: ...


def predict(model: Model | Decoder, batch: Tokens) -> Forward:
    """Runs the model. Where `batch.weights` is not 0, the hidden state is the one that predicts `batch.targets`."""
    needed = jnp.asarray(batch.weights != 0)
    if batch.sources is not None:
        needed = jax.vmap(lambda row, sources: jnp.zeros_like(row).at[sources].max(row))(needed, batch.sources)
    inputs = batch.ids, batch.positions, batch.segment_ids, batch.subtree_ends
    images = ImageInputs(**batch.images) if batch.images else None
    result = model.forward(*inputs, copies=batch.copies, needed=needed, images=images)
    if batch.sources is None:
        return result
    hidden = jnp.take_along_axis(result.hidden, batch.sources[..., None], axis=1, mode="promise_in_bounds")
    return result._replace(hidden=constrain(hidden, *RESIDUAL_AXES))


@dataclass(frozen=True)
class Preparation:
    """One split of a job's data, before the first update."""

    split: Split
    batches: Iterable[Batch]
    """Those that the job will use."""
    layout: Layout
    base: Callable[[], Model]
    """Gives the model as it is before training. It may have to be loaded."""
    known: Mapping[str, np.ndarray]
    """What `Objective.prepare` returned in an earlier attempt at the run."""


class Objective(abc.ABC):
    """The loss of an update or an eval pass is the sum of its batches' `loss`, over the sum of their `weight`."""

    inputs: ClassVar[tuple[str, ...]] = ()
    """Which of the data's own arrays the loss reads from `batch.loss_inputs`: see `Tokens`."""
    prepared_inputs: ClassVar[tuple[str, ...]] = ()
    """The further arrays in `batch.loss_inputs`, whose values `prepare` gives."""
    metrics: ClassVar[tuple[str, ...] | None] = None
    """The names of the other sums that `loss` returns. If they are declared, `best_metric` is checked at the start."""
    unit: ClassVar[str] = "tokens"
    """What `weight` counts."""
    uses_dropout: ClassVar[bool] = True
    """Whether `lora.lora_dropout` applies."""
    method: ClassVar[str | None] = None
    """The method's name in a model card."""

    def prepare(self, work: Preparation) -> Mapping[str, np.ndarray]:
        """Each of `prepared_inputs`, with a value for each of a pair's two replies: [examples, 2]."""
        return {}

    @abc.abstractmethod
    def weight(self, batch: Tokens) -> jax.Array:
        """How much one [batch, length] microbatch counts, such as the sum of its tokens' weights."""

    @abc.abstractmethod
    def loss(self, model: Model, batch: Tokens) -> tuple[jax.Array, Metrics]:
        """The microbatch's summed loss, and other sums by name.

        Each sum is divided by the weight too, and logged as `learning/<name>` and `eval/<name>`. Build the loss on
        `log_probs`, which never holds all logits. With one of `UNSUMMED` among the sums, the report has suspect rows.
        """

    def eval_loss(self, model: Model, batch: Tokens) -> tuple[jax.Array, Metrics]:
        """As `loss`. With `GREEDY` and `LEADS` among the sums, `eval_metrics` decodes only what those leave open."""
        return self.loss(model, batch)

    def log_probs(self, model: Model, batch: Tokens) -> jax.Array:
        """The log-probability of each of `batch.targets`, and 0 where `batch.weights` is."""
        factors = model.base.output_factors(predict(model, batch).hidden)
        return token_log_probs(*factors, batch.targets, batch.weights, **loss_options(model.base))


def example_losses(batch: Batch, results: Mapping[str, np.ndarray]) -> np.ndarray | None:
    """The loss of each of `batch.examples`, from a step's results on the host: a pair's, or the mean over tokens."""
    if PAIR_LOSSES in results:
        by_row = results[PAIR_LOSSES].reshape(-1, results[PAIR_LOSSES].shape[-1])
        rows = np.array([places[0] for places in batch.target_places[::2]]) // batch.tokens.ids.shape[-1]
        return by_row[rows, np.arange(len(rows)) - np.searchsorted(rows, rows)]
    if LOG_PROBS not in results or len(batch.target_weights) != len(batch.examples):
        return None
    return -batch.example_means(results[LOG_PROBS])


def loss_options(model: Decoder) -> dict[str, Any]:
    chunk = chunk_size(model.kernel.platform)
    if uses_blas(model.dtype, chunk, model.embedding[...]):
        chunk *= 2  # BLAS skips a chunk's padding, and holds no second copy of the table.
    return {"cap": model.spec.logit_soft_cap, "chunk": chunk}
