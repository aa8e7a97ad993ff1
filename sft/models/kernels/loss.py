"""Cross-entropy that never holds tokens x vocabulary logits, and skips tokens that are not supervised.

Each shard of the batch moves its supervised tokens to the front, and a loop takes them a chunk at a time until none are
left. JAX cannot differentiate a loop of unknown length, so each chunk's gradient is computed along with its loss.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Shaped

from sft.models.basic import soft_cap
from sft.models.kernels import blas, native
from sft.models.kernels.loops import loop_up_to
from sft.models.kernels.matmul import is_one_cpu, summed_outer_products, uses_blas
from sft.models.kernels.native.softmax import Softmax, softmax_in_place
from sft.sharding import constrain, mesh_axes, ways

Hidden = Float[Array, "batch length embed"]
Table = Float[Array, "vocab embed"]
ByToken = Shaped[Array, "batch length"]

SHARDS = ("activation_batch", "activation_length")
SPREAD_VOCAB = ("activation_vocab", *SHARDS)
# On a GPU the loop takes a quarter, a half, three quarters or all of the chunks.
LOOP_LENGTHS = 4


class Mix(NamedTuple):
    """Settings of the distillation loss, which is `alpha * temperature**2 * KL + (1 - alpha) * cross-entropy`."""

    alpha: float
    temperature: float
    teacher_cap: float | None
    """The soft cap on the teacher's logits."""
    is_reverse: bool = False
    """KL(student || teacher), in place of KL(teacher || student)."""


def chunk_size(platform: str) -> int:
    """Tokens per chunk.

    Small chunks waste less on padding, which is half a chunk on average. Large ones read the output table fewer times,
    which matters more on an accelerator.
    """
    return 192 if platform == "cpu" else 512


def spreads_vocabulary(tokens: int, table_shape: tuple[int, ...]) -> bool:
    """Whether the loss should shard the vocabulary over the mesh axes that otherwise shard the tokens.

    When those axes also shard the output table, either the table or the tokens must be all-gathered. True means that
    the tokens are the smaller.
    """
    by_tokens, by_table = set(mesh_axes([SHARDS], [tokens])[0]), set(mesh_axes(["embed"], table_shape[1:])[0])
    vocab = table_shape[0]
    return bool(by_tokens) and by_tokens <= by_table and tokens <= vocab and vocab % ways(SPREAD_VOCAB) == 0


def summed_cross_entropy(
    hidden: Hidden, table: Table, targets: ByToken, weights: ByToken, *, cap: float | None, chunk: int
) -> tuple[Float[Array, ""], ByToken]:
    """The sum of `-weights * log p(target)`, and the supervised targets' log-probabilities, which have no gradient.

    The sum's gradient comes from the same pass, so logits are computed once.
    """
    (hidden, targets, weights), chunk, restore = _by_shard(hidden, targets, weights, chunk)
    results: Any = _summed(hidden, table, targets, weights, None, cap, chunk, None)
    total, (log_probs,) = results
    return total, restore(jax.lax.stop_gradient(log_probs))


def summed_distillation(
    hidden: Hidden,
    table: Table,
    teacher: Any,
    targets: ByToken,
    weights: ByToken,
    mix: Mix,
    *,
    cap: float | None,
    chunk: int,
) -> Any:
    """Returns `(loss, (log_probs, cross_entropy, kl))`. Only the loss has a gradient.

    `log_probs` are the targets', and the others are weighted sums over tokens. `teacher` is the teacher's hidden states
    and output table.
    """
    teacher_hidden, teacher_table = teacher
    (teacher_hidden, _, _), _, _ = _by_shard(teacher_hidden, targets, weights, chunk)
    (hidden, targets, weights), chunk, restore = _by_shard(hidden, targets, weights, chunk)
    results: Any = _summed(hidden, table, targets, weights, (teacher_hidden, teacher_table), cap, chunk, mix)
    total, (log_probs, *sums) = results
    return total, (restore(jax.lax.stop_gradient(log_probs)), *sums)


def token_log_probs(
    hidden: Hidden, table: Table, targets: ByToken, supervised: ByToken, *, cap: float | None, chunk: int
) -> ByToken:
    """Each supervised target's log-probability, and 0 for the rest. Logits are recomputed only if the table trains."""
    (hidden, targets, weights), chunk, restore = _by_shard(hidden, targets, supervised, chunk)
    return restore(_log_probs(hidden, table, targets, weights, cap, chunk))


def token_divergences(
    hidden: Hidden, table: Table, teacher: Any, supervised: ByToken, *, cap: float | None, chunk: int
) -> ByToken:
    """KL(teacher ‖ model) at each supervised place, and 0 at the rest. `teacher` is as in `summed_distillation`."""
    targets = jnp.zeros(supervised.shape, jnp.int32)
    (teacher_hidden, _, _), _, _ = _by_shard(teacher[0], targets, supervised, chunk)
    (hidden, targets, weights), chunk, restore = _by_shard(hidden, targets, supervised, chunk)
    teacher, mix = (teacher_hidden, teacher[1]), Mix(alpha=1.0, temperature=1.0, teacher_cap=cap)
    return restore(_loop(hidden, table, targets, weights, cap, chunk, (False, False), teacher, mix)[0][1])


def token_log_probs_and_greedy(
    hidden: Hidden, table: Table, targets: ByToken, supervised: ByToken, *, cap: float | None, chunk: int
) -> list[ByToken]:
    """As `token_log_probs` with no gradient. Also each place's greedy token, and its logit's lead over the next."""
    (hidden, targets, weights), chunk, restore = _by_shard(hidden, targets, supervised, chunk)
    return list(map(restore, _loop(hidden, table, targets, weights, cap, chunk, (False, False), with_greedy=True)[0]))


def _by_shard(hidden: Array, targets: Array, weights: Array, chunk: int) -> tuple[list[Array], int, Any]:
    """Groups the three arrays by shard, with each shard's supervised tokens first.

    Also returns the chunk size to use, and a function that puts a per-token result back into [batch, length].
    """
    batch, length = targets.shape
    batch_shards, length_shards = (
        ways(name) if size % ways(name) == 0 else 1 for name, size in zip(SHARDS, targets.shape, strict=True)
    )
    tokens = batch * length // (batch_shards * length_shards)
    chunk = min(chunk, tokens)

    def by_shard(x: Array) -> Array:
        """[batch, length, ...] to [batch shards, length shards, a whole number of chunks, ...]."""
        rest = x.shape[2:]
        x = x.reshape(batch_shards, batch // batch_shards, length_shards, length // length_shards, *rest).swapaxes(1, 2)
        x = x.reshape(batch_shards, length_shards, tokens, *rest)
        x = jnp.pad(x, [(0, 0), (0, 0), (0, -tokens % chunk)] + [(0, 0)] * len(rest))
        return constrain(x, *SHARDS, *[None] * (x.ndim - 2))

    def restore(x: Array) -> Array:
        x = jnp.take_along_axis(x, jnp.argsort(order, axis=2), axis=2)[:, :, :tokens]
        return (
            x.reshape(batch_shards, length_shards, batch // batch_shards, length // length_shards)
            .swapaxes(1, 2)
            .reshape(batch, length)
        )

    hidden, targets, weights = map(by_shard, (hidden, targets, weights.astype(jnp.float32)))
    order = jnp.argsort(weights == 0, axis=2, stable=True)
    hidden = jnp.take_along_axis(hidden, order[..., None], axis=2, mode="promise_in_bounds")
    return [hidden, *(jnp.take_along_axis(x, order, axis=2) for x in (targets, weights))], chunk, restore


@functools.partial(jax.custom_vjp, nondiff_argnums=(5, 6, 7))
def _summed(hidden: Any, table: Any, targets: Any, weights: Any, teacher: Any, cap: Any, chunk: int, mix: Any) -> Any:
    return _totals(_loop(hidden, table, targets, weights, cap, chunk, (False, False), teacher, mix)[0], weights, mix)


def _summed_forward(*arguments: Any) -> Any:
    (*values, teacher), (cap, chunk, mix) = jax.tree.map(lambda x: x.value, arguments[:5]), arguments[5:]
    wanted = arguments[0].perturbed, arguments[1].perturbed
    results, *gradients = _loop(*values, cap=cap, chunk=chunk, wanted=wanted, teacher=teacher, mix=mix)
    return _totals(results, values[3], mix), gradients


def _summed_backward(cap: float | None, chunk: int, mix: Any, gradients: Any, scales: Any) -> Any:
    return *jax.tree.map(lambda g: (g * scales[0]).astype(g.dtype), gradients), None, None, None


def _totals(results: list[Array], weights: Array, mix: Mix | None) -> Any:
    log_prob, *kl = ((weights * x).sum() for x in results)
    if mix is None:
        return -log_prob, (results[0],)
    return mix.alpha * mix.temperature**2 * kl[0] - (1 - mix.alpha) * log_prob, (results[0], -log_prob, kl[0])


@functools.partial(jax.custom_vjp, nondiff_argnums=(4, 5))
def _log_probs(hidden: Array, table: Array, targets: Array, weights: Array, cap: float | None, chunk: int) -> Array:
    return _loop(hidden, table, targets, weights, cap, chunk, (False, False))[0][0]


def _log_probs_forward(*arguments: Any) -> Any:
    (hidden, table, targets, weights), (cap, chunk) = (x.value for x in arguments[:4]), arguments[4:]
    if arguments[1].perturbed:
        return _log_probs(hidden, table, targets, weights, cap, chunk), (weights, None, (hidden, table, targets))
    # A hidden state affects one log-probability only, so its gradient can be taken now and scaled later.
    results, d_hidden, _ = _loop(hidden, table, targets, jnp.float32(weights != 0), cap, chunk, (True, False))
    return results[0], (weights, d_hidden, None)


def _log_probs_backward(cap: float | None, chunk: int, residuals: Any, d_log_probs: Array) -> Any:
    weights, d_hidden, inputs = residuals
    weights = jnp.where(weights == 0, 0, -d_log_probs)
    if inputs is None:
        return (d_hidden * weights[..., None]).astype(d_hidden.dtype), None, None, None
    hidden, table, targets = inputs
    return *_loop(hidden, table, targets, weights, cap, chunk, (True, True))[1:], None, None


_summed.defvjp(_summed_forward, _summed_backward, symbolic_zeros=True)
_log_probs.defvjp(_log_probs_forward, _log_probs_backward, symbolic_zeros=True)


def _loop(
    hidden: Array,
    table: Array,
    targets: Array,
    weights: Array,
    cap: float | None,
    chunk: int,
    wanted: Any,
    teacher: Any = None,
    mix: Mix | None = None,
    with_greedy: bool = False,
) -> tuple[list[Array], Array | None, Array | None]:
    """The loop over chunks. Returns `(per-token results, d_hidden, d_table)`.

    The results are the targets' log-probabilities, the greedy tokens and their leads if asked for, and with a teacher
    the KL divergences. The gradients are those of the weighted loss. `wanted` has a flag for each, and one that is not
    wanted is None.
    """
    want_hidden, want_table = wanted
    is_spread = spreads_vocabulary(targets.size, table.shape)
    shards, vocab = ((None, None), SPREAD_VOCAB) if is_spread else (SHARDS, "activation_vocab")
    # The table is resharded once, outside the loop.
    matrix = constrain(table.astype(hidden.dtype), vocab, None)
    teacher_matrix = teacher and constrain(teacher[1].astype(teacher[0].dtype), vocab, None)
    einsum = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)
    by_blas = uses_blas(hidden.dtype, chunk, table)
    is_native = is_one_cpu() and native.is_built("softmax") and not mix

    def times_table(x: Array, weight: Array, transposed: bool) -> Array:
        if by_blas:
            return blas.product(x, blas.Stored(table[None]), weight != 0, transposed=transposed)
        return einsum("abte,ve->abtv" if transposed else "abtv,ve->abte", x, matrix)

    def add_chunk(index: Array, carry: Any) -> Any:
        by_token, d_hidden, d_table = carry

        def chunk_of(array: Array) -> Array:
            rest = [None] * (array.ndim - 2)
            # Each shard takes its slice first. Otherwise XLA gathers the whole array for every chunk.
            part = constrain(jax.lax.dynamic_slice_in_dim(array, index * chunk, chunk, 2), *SHARDS, *rest)
            return constrain(part, *shards, *rest)

        x, target, weight = chunk_of(hidden), chunk_of(targets), chunk_of(weights)
        logits = constrain(times_table(x, weight, True), *shards, None, vocab)
        if is_native:
            softmax = softmax_in_place(logits, target, weight, cap, any(wanted))
        else:
            teacher_logits = teacher and einsum("abte,ve->abtv", chunk_of(teacher[0]), teacher_matrix)
            teacher_logits = teacher and constrain(teacher_logits, *shards, None, vocab)
            softmax = _softmax(logits, target, weight, cap, teacher_logits, mix)
        results = [softmax.log_probs, *([softmax.greedy, softmax.leads] if with_greedy else [])]
        results += [] if softmax.kl is None else [softmax.kl]
        by_token = [
            jax.lax.dynamic_update_slice_in_dim(whole, jnp.where(weight != 0, part, 0), index * chunk, 2)
            for whole, part in zip(by_token, results, strict=True)
        ]
        d_logits = softmax.d_logits.astype(x.dtype)
        if want_hidden:
            d_x = constrain(times_table(d_logits, weight, False), *SHARDS, None, None).astype(x.dtype)
            d_hidden = jax.lax.dynamic_update_slice_in_dim(d_hidden, d_x, index * chunk, 2)
        if want_table and by_blas:
            d_table = blas.summed_outer_products(d_logits, x, weight != 0, d_table)
        elif want_table:
            # `summed_outer_products` copies `d_logits`, which pays only in bfloat16.
            if is_one_cpu() and x.dtype == jnp.bfloat16:
                d_table_chunk = summed_outer_products(d_logits[0, 0], x[0, 0])
            else:
                d_table_chunk = einsum("abtv,abte->ve" if is_spread else "abtv,abte->abve", d_logits, x)
            d_table = constrain(d_table + d_table_chunk, *shards, vocab, None)
        return by_token, d_hidden, d_table

    dtypes = [jnp.float32, *([jnp.int32, jnp.float32] if with_greedy else []), *([jnp.float32] if mix else [])]
    # Each shard keeps its own sums, so that devices exchange them once, after the loop. BLAS has one shard, and with
    # the table's own shape its sums need no buffer besides the gradient's.
    partial_sums = () if by_blas else (1, 1) if is_spread else hidden.shape[:2]
    start = (
        [jnp.zeros(targets.shape, dtype) for dtype in dtypes],
        jnp.zeros_like(hidden) if want_hidden else None,
        jnp.zeros((*partial_sums, *table.shape), jnp.float32) if want_table else None,
    )
    chunks = -(-jnp.where(weights != 0, jnp.arange(targets.shape[2]) + 1, 0).max() // chunk)
    by_token, d_hidden, d_table = loop_up_to(chunks, targets.shape[2] // chunk, add_chunk, start, LOOP_LENGTHS)
    if want_table:
        d_table = constrain(d_table.sum(axis=range(len(partial_sums))), "vocab", "embed").astype(table.dtype)
    return by_token, d_hidden, d_table


def _softmax(
    logits: Array, targets: Array, weights: Array, cap: float | None, teacher_logits: Any, mix: Mix | None
) -> Softmax:
    """In plain JAX, for any device. XLA drops the results that are not used."""
    logits = soft_cap(logits, cap)
    max_logit = logits.max(axis=-1, keepdims=True)
    exp_logits = jnp.exp(logits - max_logit)
    denominator = exp_logits.sum(axis=-1, keepdims=True)
    target_logit = jnp.take_along_axis(logits, targets[..., None], axis=-1, mode="promise_in_bounds")
    log_probs = (target_logit - max_logit - jnp.log(denominator))[..., 0]
    tokens, greedy = jnp.arange(logits.shape[-1]), logits.argmax(axis=-1).astype(jnp.int32)
    leads = max_logit[..., 0] - jnp.where(greedy[..., None] == tokens, -jnp.inf, logits).max(axis=-1)
    kl, d_logits = None, exp_logits * (1 / denominator) - (targets[..., None] == tokens)
    if mix:
        log_p, log_q = (
            jax.nn.log_softmax(z / mix.temperature) for z in (soft_cap(teacher_logits, mix.teacher_cap), logits)
        )
        if mix.is_reverse:
            kl = (jnp.exp(log_q) * (log_q - log_p)).sum(axis=-1)
            d_kl = jnp.exp(log_q) * (log_q - log_p - kl[..., None])
        else:
            kl, d_kl = (jnp.exp(log_p) * (log_p - log_q)).sum(axis=-1), jnp.exp(log_q) - jnp.exp(log_p)
        d_logits = (1 - mix.alpha) * d_logits + mix.alpha * mix.temperature * d_kl
    if cap:
        d_logits *= 1 - (logits / cap) ** 2
    return Softmax(log_probs, greedy, leads, jnp.where(weights[..., None] != 0, d_logits * weights[..., None], 0), kl)
