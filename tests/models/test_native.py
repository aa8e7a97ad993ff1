"""The CPU's native attention and softmax against plain JAX."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from sft.models.kernels import native
from sft.models.kernels.attention import Kernel
from sft.models.kernels.cached import cached_attention
from sft.models.kernels.mask import TokenPositions
from sft.models.kernels.native.attention import native_cached_attention
from sft.models.kernels.native.softmax import softmax_in_place
from sft.models.mixers.mixer import CachedState
from sft.models.spec import AttentionSpec, RopeSpec

pytestmark = pytest.mark.skipif(not shutil.which("c++"), reason="the kernel is built only where there is a compiler")


def random_tries(rng, batch, length, is_trie):
    """Rows of examples or tries of any sizes, and then padding. With `is_trie=None`, a row is one example."""
    segment, depth, end = np.zeros((3, batch, length), np.int32)
    for row in range(batch):
        path, used = [], length if row == 0 else rng.integers(length + 1)
        for index in range(used):
            if rng.random() < 0.04 and is_trie is not None:
                path = path[: rng.integers(len(path) + 1) if is_trie else 0]
            segment[row, index], depth[row, index] = segment[row].max() + (not path), len(path)
            path.append(index)
            end[row, path] = index + 1
    return TokenPositions(np.indices(segment.shape, np.int32)[1], depth, segment, end if is_trie else None)


def values_and_gradients(kernel, spec, arrays, sinks, q_positions, kv_positions):
    def both(q, k, v, d_y):
        y, pull_back = jax.vjp(lambda *x: kernel.run(*x[:3], q_positions, kv_positions, spec, x[3]), q, k, v, sinks)
        return jax.tree.leaves((y, pull_back(d_y)))

    return jax.jit(both)(*arrays)


@settings(max_examples=5)
@example(shape=(1, 300, 1, 1, 64, 64), is_trie=True, window=None, cap=None, first_query=0, spread=1)
@example(shape=(1, 260, 2, 2, 32, 64), is_trie=None, window=150, cap=2.0, first_query=0, spread=1)
@example(shape=(3, 200, 2, 3, 80, 24), is_trie=True, window=9, cap=3.0, first_query=100, spread=1)
@example(shape=(2, 97, 3, 1, 192, 128), is_trie=False, window=None, cap=50.0, first_query=0, spread=30)
@given(
    shape=st.tuples(*(st.integers(1, most) for most in (3, 260, 3, 4, 100, 100))),
    is_trie=st.booleans(),
    window=st.none() | st.integers(1, 80),
    cap=st.sampled_from([None, 2.0]),
    first_query=st.integers(0, 100),
    spread=st.just(1),
)
def test_values_and_gradients_are_those_of_plain_jax(shape, is_trie, window, cap, first_query, spread):
    batch, length, kv_heads, group, key_size, value_size = shape
    rng, heads, first_query = np.random.default_rng(shape), kv_heads * group, first_query % length
    spec = AttentionSpec(heads, kv_heads, key_size, spread * key_size**-0.5, RopeSpec(1e4), window, cap)
    kv_positions = random_tries(rng, batch, length, is_trie)
    q_positions = kv_positions.map(lambda x: x[:, first_query:])
    sizes = [(heads, key_size), (kv_heads, key_size), (kv_heads, value_size), (heads, value_size)]
    q, k, v, d_y = (rng.standard_normal((batch, length, *size), np.float32) for size in sizes)
    sinks = rng.standard_normal(heads, np.float32) if window else None
    inputs = spec, (q[:, first_query:], k, v, d_y[:, first_query:]), sinks, q_positions, kv_positions
    expected = values_and_gradients(Kernel(), *inputs)
    for lanes, precision in [(4, "highest"), (8, "highest"), (16, "highest"), (16, "bfloat16")]:
        with pytest.MonkeyPatch.context() as patch, jax.default_matmul_precision(precision):
            patch.setattr(native, "MOST_LANES", lanes)
            found = values_and_gradients(Kernel(is_fused=True), *inputs)
        tolerance = 0.015 * spread**0.5 if precision == "bfloat16" else 2e-5
        for a, b in zip(found, expected, strict=True):
            np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * max(1, np.abs(b).max()))


@settings(max_examples=4)
@example(shape=(5, 1, 2, 3, 64, 32), prefix=150, window=None, cap=None, dtype=jnp.float32)
@example(shape=(2, 40, 1, 1, 32, 32), prefix=200, window=100, cap=2.0, dtype=jnp.float32)
@given(
    shape=st.tuples(*(st.integers(1, most) for most in (4, 40, 2, 3, 70, 70))),
    prefix=st.integers(0, 200),
    window=st.none() | st.integers(1, 80),
    cap=st.sampled_from([None, 2.0]),
    dtype=st.sampled_from([jnp.float32, jnp.bfloat16]),
)
def test_attention_over_a_shared_prefix_and_a_cache_is_that_of_plain_jax(shape, prefix, window, cap, dtype):
    (batch, length, kv_heads, group, *sizes), rng = shape, np.random.default_rng(shape)
    heads, cached = kv_heads * group, rng.integers(0, 80, (batch, 1))
    spec = AttentionSpec(heads, kv_heads, sizes[0], sizes[0] ** -0.5, RopeSpec(1e4), window, cap)

    def part(rows, capacity, start, used):
        """The second of three layers."""
        position = np.broadcast_to(start + np.arange(capacity), (rows, capacity))
        stacks = [rng.standard_normal((3, rows, kv_heads, capacity, size)).astype(dtype) for size in sizes]
        positions = TokenPositions(position, position, np.int32(position < start + used))
        return CachedState([x[1] for x in stacks], positions, (stacks, 1))

    new = part(batch, length, prefix + cached, rng.integers(1, length + 1, (batch, 1)))
    parts, positions = [part(1, 200, 0, prefix), part(batch, 80, prefix, cached), new], new.token_positions
    q = rng.standard_normal((batch, length, heads, sizes[0]), np.float32)
    sinks, is_real = rng.standard_normal(heads, np.float32) if window else None, positions.segment != 0
    found = jax.jit(native_cached_attention, static_argnums=3)(q, positions, parts, spec, sinks)
    expected = jax.jit(cached_attention, static_argnums=(3, 5))(q, positions, parts, spec, sinks, "cpu")
    np.testing.assert_allclose(found[is_real], expected[is_real], rtol=0, atol=2e-5)
    assert np.isfinite(found).all()


@pytest.mark.parametrize(("cap", "precision"), [(None, "highest"), (2.0, "highest"), (None, "bfloat16")])
def test_a_nan_reaches_the_queries_that_see_it(cap, precision):
    order, (q, k, v) = np.arange(70, dtype=np.int32)[None], np.ones((3, 1, 70, 1, 8), np.float32)
    positions, k[0, 40] = TokenPositions(order, order, np.ones_like(order)), np.nan
    spec = AttentionSpec(1, 1, 8, 1, RopeSpec(1e4), None, cap)
    with jax.default_matmul_precision(precision):
        y = Kernel(is_fused=True).run(q, k, v, positions, positions, spec)
    assert np.isnan(y[0, :, 0, 0]).tolist() == [False] * 40 + [True] * 30


@settings(max_examples=4)
@example(vocab=1, cap=None, spread=1)
@example(vocab=50_001, cap=None, spread=100)
@example(vocab=512, cap=30.0, spread=20)
@given(vocab=st.integers(2, 700), cap=st.sampled_from([None, 2.0]), spread=st.just(1))
def test_the_softmax_is_optaxs(vocab, cap, spread):
    rng, weights = np.random.default_rng(vocab), np.float32([1, 0, -0.5, 3, 1])
    logits, targets = spread * rng.standard_normal((5, vocab), np.float32), rng.integers(vocab, size=5)
    targets[0], is_used = logits[0].argmax(), weights != 0

    def loss(logits):
        capped = jnp.tanh(logits / cap) * cap if cap else logits
        losses = optax.softmax_cross_entropy_with_integer_labels(capped, targets)
        return (weights * losses).sum(), (losses, capped)

    d_logits, (losses, capped) = jax.jit(jax.grad(loss, has_aux=True))(logits)
    ranked = np.sort(np.pad(capped, [(0, 0), (1, 0)], constant_values=-np.inf))
    for lanes in (4, 8, 16):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(native, "MOST_LANES", lanes)
            train, eval = (softmax_in_place(logits, targets, weights, cap, flag) for flag in (True, False))
        np.testing.assert_allclose(train.d_logits, d_logits, atol=2e-5)
        np.testing.assert_allclose([train.log_probs, eval.log_probs], [-losses * is_used] * 2, atol=2e-5, rtol=1e-6)
        np.testing.assert_allclose(eval.leads, np.where(is_used, ranked[:, -1] - ranked[:, -2], 0), atol=2e-5)
        np.testing.assert_array_equal(eval.greedy, logits.argmax(axis=1) * is_used)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_logit_that_is_not_finite_shows_in_the_loss_of_a_supervised_token_only(bad):
    logits = np.float32([[0, bad, 1]] * 2)
    found = softmax_in_place(logits, np.array([0, 0]), np.float32([1, 0]), None, True)
    assert np.isnan(found.log_probs).tolist() == [True, False] and not found.d_logits[1].any()
