"""The CPU's products through BLAS, against NumPy's and in training against PyTorch."""

import ctypes
import shutil
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy.linalg import cython_blas

from sft.models.kernels import blas
from tests import reference, tiny
from tests.training.test_balance import ASKS, transformers_update
from tests.training.test_parity import with_our_adapters

pytestmark = pytest.mark.skipif(
    not shutil.which("c++") or sys.platform != "linux", reason="needs a compiler, and SciPy's OpenBLAS"
)
needs_bfloat16 = pytest.mark.skipif(not blas.has_bfloat16(), reason="needs a CPU with bfloat16 instructions")


@pytest.fixture(autouse=True, scope="module")
def loaded():
    assert blas.is_faster(1, (blas.LEAST_SIDE, blas.LEAST_SIDE))


SIDES = st.tuples(st.integers(1, 300), st.integers(1, 200), st.integers(1, 200))


@pytest.mark.parametrize("precision", ["highest", pytest.param("bfloat16", marks=needs_bfloat16)])
@settings(max_examples=8)
@example(sides=(1, 576, 1536), share=1, transposed=True, dtype=jnp.bfloat16)
@example(sides=(1, 70, 50), share=1, transposed=False, dtype=jnp.float32)
@example(sides=(90, 4500, 1100), share=0.3, transposed=False, dtype=jnp.bfloat16)
@example(sides=(90, 4500, 33), share=0.9, transposed=True, dtype=jnp.bfloat16)
@example(sides=(600, 2052, 600), share=1, transposed=True, dtype=jnp.bfloat16)
@example(sides=(300, 772, 1100), share=1, transposed=True, dtype=jnp.float32)
@example(sides=(700, 388, 196), share=0.5, transposed=True, dtype=jnp.float32)
@example(sides=(600, 700, 1099), share=0.6, transposed=True, dtype=jnp.bfloat16)
@example(sides=(600, 700, 1100), share=1, transposed=False, dtype=jnp.float32)
@example(sides=(7, 9, 11), share=0, transposed=True, dtype=jnp.float32)
@given(
    sides=SIDES,
    share=st.sampled_from([0.1, 0.5, 0.9, 1]),
    transposed=st.booleans(),
    dtype=st.sampled_from([jnp.float32, jnp.bfloat16]),
)
def test_the_needed_rows_products_are_numpys(precision, sides, share, transposed, dtype):
    (rows, inputs, outputs), rng = sides, np.random.default_rng(sides)
    x, d_y = (rng.standard_normal((rows, size), np.float32) for size in (inputs, outputs))
    matrices, needed = rng.standard_normal((3, inputs, outputs)).astype(dtype), rng.random(rows) < share
    total, d_y = rng.standard_normal((inputs, outputs), np.float32), d_y * needed[:, None]

    @jax.jit
    def products(x, stack, needed, d_y, total):
        sums = [blas.summed_outer_products(x, d_y, needed, *before) for before in ([], [total])]
        stored = blas.Stored(stack, 2)
        return *(blas.product(x, stored, needed, *before, transposed=transposed) for before in ([], [d_y])), *sums

    # A single row is not rounded, and a matrix is dithered, so those get values that need no rounding.
    rounds = precision == "bfloat16"
    matrices = rounded(matrices).astype(dtype) if rounds else matrices
    x, d_y = (rounded(array) if rounds and min(needed.sum(), inputs) == 1 else array for array in (x, d_y))
    with jax.default_matmul_precision(precision):
        found = products(x, matrices.mT if transposed else matrices, needed, d_y, total)
    y, y_added, outer, added = map(np.asarray, found)
    x, factor = (rounded(array) if rounds else array for array in (x, d_y))
    expected = x @ matrices[2].astype(np.float32)
    expected[~needed & ~y.any(axis=1)] = 0
    for ours, theirs in [
        (y, expected),
        (y_added, expected + d_y),
        (outer, x.T @ factor),
        (added, total + x.T @ factor),
    ]:
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5 * max(1, np.abs(theirs).max()))


def rounded(x):
    return x.astype(jnp.bfloat16).astype(np.float32)


def product_in_bfloat16(x, matrix, transposed=True):
    with jax.default_matmul_precision("bfloat16"):
        return np.asarray(blas.product(x, blas.Stored(matrix[None]), np.ones(len(x), bool), transposed=transposed))


@needs_bfloat16
def test_an_update_too_small_for_bfloat16_still_moves_the_product_both_ways():
    """A weight of 1 has neighbours 1 / 128 above it and 1 / 256 below."""
    size, update = 700, 1e-3
    matrix, identity = np.full((size, size), 1 + update, np.float32), np.eye(size, dtype=np.float32)
    as_multiplied = product_in_bfloat16(identity, matrix, transposed=False)
    assert (rounded(matrix) == 1).all() and set(as_multiplied.ravel()) == {1, 1 + 1 / 128}
    assert as_multiplied.mean(axis=1) - 1 == pytest.approx(update, rel=0.05)
    # The backward pass sees the weights that the forward pass did.
    np.testing.assert_array_equal(product_in_bfloat16(identity, matrix).T, as_multiplied)


@needs_bfloat16
@pytest.mark.parametrize("bits", [0x7FFFFFFF, 0xFFFFFFFF, 0x7F800001, 0x7F800000])
def test_rounding_keeps_a_nan_or_an_infinity(bits):
    bad, ones = np.full((2, 2), bits, np.uint32).view(np.float32), np.ones((2, 2), np.float32)
    for factors in [(bad, ones), (ones, bad)]:
        np.testing.assert_array_equal(product_in_bfloat16(*factors), bad)


def test_scipy_and_pytorch_keep_their_threads():
    set_threads = ctypes.CDLL(cython_blas.__file__).openblas_set_num_threads_local
    before, torchs = set_threads(2), torch.get_num_threads()
    torch.set_num_threads(2)
    blas.product(jnp.ones((2, 4)), blas.Stored(jnp.ones((1, 4, 4))), jnp.ones(2, bool), transposed=True).item(0)
    found = set_threads(before), torch.get_num_threads()
    torch.set_num_threads(torchs)
    assert found == (2, 2)


@pytest.mark.parametrize(("margin", "wins"), [(1e3, True), (1e-3, False)])
def test_the_trial_runs_inside_a_trace_and_decides_only_for_many_rows(monkeypatch, margin, wins):
    monkeypatch.setattr(blas, "XLA_MARGIN", margin)
    monkeypatch.setattr(blas, "_wins_trial", blas._wins_trial.__wrapped__)
    shape = blas.LEAST_SIDE, blas.LEAST_SIDE
    assert jax.jit(lambda: [blas.is_faster(blas.FEW_ROWS + more, shape) for more in (0, 1)])() == [True, wins]


@pytest.mark.parametrize("lora", [False, True])
def test_training_through_blas_matches_pytorch(finetune, tmp_path, chats, eval_chats, monkeypatch, lora):
    """Rows have padding, shared prefixes and unsupervised tokens. With LoRA the base is read as bfloat16."""
    calls, product = [], blas.product
    monkeypatch.setattr(blas, "product", lambda *given, **named: calls.append(given[1]) or product(*given, **named))
    monkeypatch.setattr(blas, "is_faster", lambda rows, shape: min(shape) > 4)
    folder = tiny.save_model("llama", tmp_path / "narrow", torch.bfloat16)
    adapters = {"enable_lora": True, "lora_rank": 4, "lora_alpha": 4} if lora else {}
    packed = {"packing": True, "enable_data_shuffling": True, "max_target_length": 640}
    run = finetune(model=folder, steps=None, num_epoch=1, per_device_batch_size=2, lora=adapters, **packed)
    model = with_our_adapters(folder, adapters)[0] if lora else reference.load(folder)
    reference.assert_matches(run, reference.train(model, chats, eval_chats, (24,)))
    assert {str(stored.matrices.dtype) for stored in calls} == {"bfloat16" if lora else "float32"}


@needs_bfloat16
def test_by_default_only_the_train_steps_round_and_they_follow_float32(finetune, tmp_path, eval_chats):
    """The updates are too small to change a bfloat16 weight, so rounding to the nearest would learn nothing."""
    shape = {"hidden_size": 512, "intermediate_size": 256, "head_dim": 64}
    folder = tiny.save_model("llama", tmp_path / "wide", torch.bfloat16, **shape)
    same = tiny.write_jsonl(tmp_path / "same.jsonl", tiny.conversations(4, seed=1))
    keys = {"model": folder, "train_file": same, "learning_rate": 1e-5}
    exact, found = finetune(**keys, dtype="float32", run_name="exact"), finetune(**keys)
    losses, exact_losses = (np.array(tiny.column(run, "learning/loss")) for run in (found, exact))
    assert losses[0] != exact_losses[0] and losses == pytest.approx(exact_losses, rel=2e-3)
    assert np.diff(losses) == pytest.approx(np.diff(exact_losses), rel=0.2)
    untuned = reference.mean_loss(reference.load(folder), reference.encode(eval_chats)).item()
    assert tiny.column(found, "eval/avg_loss")[0] == pytest.approx(untuned, rel=1e-5)
    assert [yaml.safe_load((run.path / "config.yml").read_text())["cpu_matmul_dtype"] for run in (found, exact)] == [
        "bfloat16",
        "float32",
    ]


def test_the_last_router_sees_the_tokens_that_predict_no_target(finetune, model_folder, chats, monkeypatch):
    monkeypatch.setattr(blas, "is_faster", lambda rows, shape: min(shape) > 4)
    folder = model_folder("mixtral", **ASKS)
    run = finetune(model=folder, steps=1, per_device_batch_size=len(reference.encode(chats)))
    reference.assert_matches(run, transformers_update(folder, chats)[0])
