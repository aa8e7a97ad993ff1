"""Reading Hugging Face models, and the two loops with hand-written gradients."""

import json
import math
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from sft.config.presets import presets
from sft.errors import UserError
from sft.models.decoder import Decoder
from sft.models.families import read_architecture
from sft.models.kernels.loss import summed_cross_entropy, token_log_probs, token_log_probs_and_greedy
from sft.models.kernels.mask import TokenPositions
from sft.models.kernels.tiled import tiled_attention
from sft.models.spec import AttentionSpec, RopeSpec
from sft.models.weights import hf_shapes
from tests import tiny


def load(folder, **keys):
    return tiny.load({"model": folder} | keys)[0]


@pytest.mark.parametrize("name", {str(preset.hf_config): name for name, preset in presets().items()}.values())
def test_a_preset_has_the_tensors_that_transformers_gives_its_config(name):
    config = presets()[name].hf_config
    family, spec = read_architecture(config, name)
    with torch.device("meta"):
        theirs = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**json.loads(json.dumps(config)))
        )
    shapes = hf_shapes(Decoder(spec), family)
    assert sum(map(math.prod, shapes.values())) == sum(t.numel() for t in theirs.state_dict().values()) - (
        spec.vocab_size * spec.hidden_size * spec.tied_embeddings
    )
    # Both spellings of the config, the preset's old one and the one that transformers writes now, read alike.
    assert read_architecture(theirs.config.to_dict(), name)[1] == spec


def test_gemma_scans_in_pairs():
    spec = read_architecture(presets()["gemma2-2b"].hf_config, "")[1]
    assert [(group.repeats, [layer.mixer.window for layer in group.pattern]) for group in spec.groups] == [
        (13, [4096, None])
    ]


def test_weights_go_from_several_files_straight_into_their_shards(model_folder):
    assert len(list(model_folder("llama").glob("*.safetensors"))) > 1
    model = load(model_folder("llama"))
    assert {shard.data.shape for shard in model.embedding[...].addressable_shards} == {(tiny.VOCAB_SIZE, 32 // 4)}


def test_random_weights_are_the_same_on_any_mesh(model_folder):
    one, other = (load(model_folder("llama"), weights="random", ici_tensor_parallelism=size) for size in (1, 2))
    jax.tree.map(np.testing.assert_array_equal, one, other)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2"}, "model_type 'gpt2' is not supported"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, "rope_type='dynamic'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "mish"}, "hidden_act='mish'"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"num_hidden_layers": 3}, "lacks tensors: model.layers.2"),
        ({"num_hidden_layers": 1}, "has unused tensors: model.layers.1"),
        ({"intermediate_size": 64}, r"has shape \(32, 48\)"),
    ],
)
def test_a_model_that_would_not_be_followed_exactly_is_refused_by_name(model_folder, tmp_path, change, message):
    config = shutil.copytree(model_folder("llama"), tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(UserError, match=message):
        load(config.parent)


def test_a_cut_off_file_is_named(model_folder, tmp_path):
    folder = shutil.copytree(model_folder("llama"), tmp_path / "model")
    file = min(folder.glob("*.safetensors"))
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(UserError, match=f"{file.name} is damaged"):
        load(folder)


@settings(max_examples=12)
@given(seed=st.integers(0, 99), share=st.sampled_from([0, 0.1, 0.6, 1]), cap=st.sampled_from([None, 2.0]))
def test_the_chunked_loss_equals_optax_on_all_logits(seed, share, cap):
    draw = np.random.default_rng(seed)
    hidden, table = draw.normal(size=(2, 11, 4)).astype("float32"), draw.normal(size=(9, 4)).astype("float32")
    targets, supervised = draw.integers(9, size=(2, 11)), (draw.random((2, 11)) < share) * draw.integers(1, 4, (2, 11))

    def plain(hidden, table):
        logits = hidden @ table.T
        logits = jnp.tanh(logits / cap) * cap if cap else logits
        return (optax.softmax_cross_entropy_with_integer_labels(logits, targets) * supervised).sum() / 3

    def chunked(hidden, table):
        return summed_cross_entropy(hidden, table, targets, supervised, cap=cap, chunk=5)[0] / 3

    def by_token(hidden, table):
        return -(token_log_probs(hidden, table, targets, supervised, cap=cap, chunk=5) * supervised).sum() / 3

    expected, *others = (jax.jit(jax.value_and_grad(f, (0, 1)))(hidden, table) for f in (plain, chunked, by_token))
    for found in others:
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=3e-5, rtol=1e-5), found, expected)
    with_frozen_table = jax.jit(jax.grad(by_token))(hidden, table)
    np.testing.assert_allclose(with_frozen_table, expected[1][0], atol=3e-5, rtol=1e-5)


def test_the_greedy_tokens_lead_is_over_the_next_logit():
    logits, targets, weights = jnp.array([[[1, 4, 2.5]] * 3]), jnp.array([[1, 0, 2]]), jnp.array([[1, 0, 2]])
    log_probs, greedy, leads = token_log_probs_and_greedy(logits, jnp.eye(3), targets, weights, cap=None, chunk=2)
    assert (greedy.tolist(), leads.tolist()) == ([[1, 0, 1]], [[1.5, 0, 1.5]])
    np.testing.assert_allclose(log_probs[0], jax.nn.log_softmax(logits[0, 0])[targets[0]] * np.array([1, 0, 1]), 1e-6)


def test_token_log_probs_compute_logits_once_when_the_table_is_frozen():
    def total(hidden, table):
        return token_log_probs(hidden, table, jnp.zeros((1, 8), int), jnp.ones((1, 8)), cap=None, chunk=4).sum()

    program = jax.make_jaxpr(jax.value_and_grad(total))(jnp.ones((1, 8, 4)), jnp.ones((9, 4)))
    assert str(program).count("dot_general") == 2, "the logits, and the hidden states' gradient"


def test_the_loss_never_holds_all_logits():
    tokens, vocab = 4096, 8192
    shapes = [
        jax.ShapeDtypeStruct(*s)
        for s in [((1, tokens, 8), "f4"), ((vocab, 8), "f4"), ((1, tokens), "i4"), ((1, tokens), bool)]
    ]
    gradient = jax.jit(jax.grad(lambda *arrays: summed_cross_entropy(*arrays, cap=None, chunk=64)[0], (0, 1)))
    assert gradient.lower(*shapes).compile().memory_analysis().temp_size_in_bytes < tokens * vocab * 4 / 10


@settings(max_examples=12)
@given(
    lengths=st.lists(st.integers(1, 12), min_size=1, max_size=4),
    padding=st.tuples(st.integers(0, 9), st.integers(0, 9)),
    window=st.sampled_from([None, 1, 6]),
)
def test_tiled_attention_equals_jax_on_each_example_alone(lengths, padding, window):
    segment = np.pad(np.repeat(np.arange(1, len(lengths) + 1), lengths), padding)
    position = np.pad(np.concatenate([np.arange(n) for n in lengths]), padding)
    positions = TokenPositions(
        *(np.stack([x, x]).astype("int32") for x in (np.arange(len(segment)), position, segment))
    )
    spec = AttentionSpec(4, 2, 8, 0.3, RopeSpec(1e4), window)
    q, k, v, weights = (
        np.random.default_rng(i).normal(size=(2, len(segment), n, 8)).astype("f4") for i, n in enumerate([4, 2, 2, 4])
    )

    def plain(q, k, v):
        options = {"scale": 0.3, "is_causal": True, "local_window_size": window and (window - 1, 0)}
        parts = [segment == number for number in range(1, len(lengths) + 1)]
        return sum(
            (jax.nn.dot_product_attention(q[:, p], k[:, p], v[:, p], **options) * weights[:, p]).sum() for p in parts
        )

    def tiled(q, k, v):
        return (tiled_attention(q, k, v, positions, positions, spec, tile=4) * weights).sum()

    found, expected = (jax.jit(jax.value_and_grad(f, (0, 1, 2)))(q, k, v) for f in (tiled, plain))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4, rtol=1e-4), found, expected)
