"""A row that is laid out as a trie gives the numbers of its examples computed apart."""

import functools
from os.path import commonprefix

import jax
import numpy as np
import pytest
import torch
from flax import nnx
from hypothesis import example, given, settings
from hypothesis import strategies as st

import sft
from sft.adapters import TunixMaxTextAdapter
from sft.data.batching import joining
from sft.data.batching.batches import eval_batches
from sft.data.batching.packing import Packing
from sft.data.batching.split import Split
from sft.models.kernels import attention
from sft.training import steps
from sft.training.objectives.cross_entropy import CrossEntropy
from tests import reference, tiny
from tests.data.test_branches import split_by_turn, thinking_conversation

ROWS, LENGTH = 6, 96
SYSTEM = {"role": "system", "content": "the old cat sees a small green bird and then the dog eats"}
CASES = {
    "windows and caps": ("gemma2", {}),
    "latent attention, experts and LoRA": ("deepseek_v3", {"lora.enable_lora": True}),
    "a sharded sequence": ("gemma3_text", {"ici_context_parallelism": 4}),
}


@st.composite
def tries(draw):
    """Each example continues a prefix of an earlier one, so they fork anywhere, repeat, and contain each other."""
    pairs = []
    for _ in range(draw(st.integers(2, ROWS))):
        stem = draw(st.sampled_from([[], *(ids for ids, _ in pairs)]))
        stem = stem[: draw(st.integers(0, len(stem)))] if draw(st.booleans()) else stem
        ids = (stem + draw(st.lists(st.integers(3, 6), min_size=max(0, 2 - len(stem)), max_size=9)))[: LENGTH // ROWS]
        weights = draw(st.lists(st.sampled_from([0, 1, 0.3, 2.5]), min_size=len(ids) - 2, max_size=len(ids) - 2))
        pairs.append((ids, [0, *weights, 1]))
    return pairs


@pytest.fixture(scope="module")
def loss_and_gradients(model_folder):
    @functools.cache
    def compiled(case):
        family, keys = CASES[case]
        decoder, spec = tiny.load({"model": model_folder(family), "ici_fsdp_parallelism": -1} | keys)
        structure, trained, frozen = nnx.split(TunixMaxTextAdapter(decoder), decoder.trainable, ...)

        def loss(trained, tokens):
            return CrossEntropy().loss(nnx.merge(structure, trained, frozen), tokens)[0] / tokens.weights.sum()

        return functools.partial(jax.jit(jax.value_and_grad(loss)), trained), spec.train_layout

    def run(case, pairs, packing, rows):
        (batch,) = eval_batches(Split("train", tiny.as_examples(pairs), packing), rows, -1)
        function, layout = compiled(case)
        with layout.active():
            return function(batch.tokens.map(lambda x: x[0]))

    return run


@pytest.mark.parametrize("case", tiny.in_ci(CASES, "windows and caps", "latent attention, experts and LoRA"))
@settings(max_examples=25)
@example(pairs=[([3, 4, 5], [False, True, True])] * 2 + [([3, 4], [False, True]), ([3, 4, 6], [False, False, True])])
@given(pairs=tries())
def test_a_random_trie_gives_the_loss_and_gradients_of_its_examples(loss_and_gradients, model_folder, case, pairs):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "tile_size", lambda *_: 4)  # So that tiles between a prefix and a branch are skipped.
        shared = loss_and_gradients(case, pairs, Packing(LENGTH, shares=True), 1)
    apart = loss_and_gradients(case, pairs, Packing(LENGTH // ROWS, packs=False), ROWS)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4 * max(np.abs(b).max(), 0.01)), shared, apart)
    rows = [tuple(map(torch.tensor, pair)) for pair in pairs]
    expected = reference.mean_loss(reference.load(model_folder(CASES[case][0])), rows).item()
    assert shared[0] == pytest.approx(expected, rel=1e-4)


@pytest.fixture
def keys(keys, tmp_path):
    def under_one_system_prompt(name, count):
        rows = [{"messages": [SYSTEM, *row["messages"]]} for row in tiny.conversations(count, seed=count)]
        return tiny.write_jsonl(tmp_path / name, rows)

    files = {
        "train_file": under_one_system_prompt("train.jsonl", 24),
        "eval_file": under_one_system_prompt("e.jsonl", 7),
    }
    return keys | files | {"packing": True, "enable_data_shuffling": True, "max_target_length": 256}


@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.exhaustive)])
def test_a_devices_rows_compute_their_common_prefix_once(finetune, keys, monkeypatch, devices):
    monkeypatch.setattr(joining, "LENGTH_MULTIPLE", 1)
    shapes, call = set(), steps.EvalStep.__call__
    monkeypatch.setattr(steps.EvalStep, "__call__", lambda step, x: shapes.add(x.ids.shape[:2]) or call(step, x))
    batch = {"per_device_batch_size": 8 // devices, "gradient_accumulation_steps": 3, "max_target_length": 96}
    run = finetune(devices, steps=None, num_epoch=1, eval_per_device_batch_size=4, **batch)
    reference.assert_matches(run, reference.full(keys["model"], keys["train_file"], keys["eval_file"], (24,)))
    ids = [row[0].tolist() for row in reference.encode(keys["train_file"])]
    distinct, system = len({tuple(x[:end]) for x in ids for end in range(1, len(x) + 1)}), len(commonprefix(ids))
    assert shapes == {(1, devices)} and run.metrics[1]["perf/computed_tokens"] < distinct + 3 * devices * (system + 9)


@given(pairs=tries(), rows=st.integers(2, 4), batch_rows=st.integers(1, 2), limit=st.integers(-1, 2))
def test_joined_rows_hold_the_same_targets(pairs, rows, batch_rows, limit):
    prefixed = [([7] * 8 + ids, [0] * 8 + weights) for ids, weights in pairs]
    split = Split("eval", tiny.as_examples(prefixed), Packing(8 + LENGTH // ROWS, shares=True))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(joining, "LENGTH_MULTIPLE", 1)
        joined = joining.Joining.of(rows, split.packing.capacity, split.prefix_of_all)

    def targets(batches):
        return [
            (n, x.tokens.targets.ravel()[at].tolist())
            for x in batches
            for n, at in zip(x.examples, x.target_places, strict=True)
        ]

    assert joined and targets(eval_batches(split, batch_rows, limit, joined)) == targets(
        eval_batches(split, batch_rows, limit)
    )


def test_an_accumulated_update_on_a_sharded_sequence_matches_pytorch_and_counts_its_work(finetune, keys, logs):
    batch = {"per_device_batch_size": 0.5, "gradient_accumulation_steps": 3, "ici_context_parallelism": 2}
    run = finetune(4, steps=None, num_epoch=1, **batch)
    reference.assert_matches(run, reference.full(keys["model"], keys["train_file"], keys["eval_file"], (24,)))
    model, visits = reference.load(keys["model"]), np.sort(tiny.visits(run), order="example")
    alone = [reference.mean_loss(model, [row]).item() for row in reference.encode(keys["train_file"])]
    assert visits["loss"].tolist() == pytest.approx(alone, rel=1e-4)
    line, system = run.metrics[1], len(tiny.make_tokenizer().encode(SYSTEM["content"]))
    assert line["perf/examples"] == 24 and line["perf/computed_tokens"] < line["perf/tokens"] - 18 * system
    saving = f"Shared prefixes leave {line['perf/computed_tokens']:,} tokens to compute"
    for text in (logs.text, repr(sft.preview_data(**keys)), (run.path / "report.html").read_text()):
        assert saving in text and "an update holds about" in text


# As reasoning models' templates do, it shows reasoning only behind the last user turn.
FORGETFUL = tiny.TEMPLATE.replace(
    "{{ m.content }}",
    "{% if loop.last and m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}",
)


@pytest.mark.parametrize("family", tiny.in_ci(["llama", "qwen3_5_text"], "llama"))
def test_weighted_branches_give_the_updates_of_separate_examples_in_pytorch(finetune, model_folder, tmp_path, family):
    (template := tmp_path / "forgetful.jinja").write_text(FORGETFUL)
    rows = [thinking_conversation(3, seed) | {"weight": weight} for seed, weight in enumerate([1, 0.25, 3, 0.5])]
    for row, weight in zip(rows, [0.1, 2, 0, 1], strict=True):
        row["messages"][3]["weight"] = weight
    file, folder = tiny.write_jsonl(tmp_path / "thinking.jsonl", rows), model_folder(family)
    data = {"model": folder, "train_file": file, "eval_file": file, "chat_template_path": template}
    batch = {"per_device_batch_size": 2, "gradient_accumulation_steps": 3, "enable_data_shuffling": False}
    run = finetune(steps=None, num_epoch=1, **data, **batch)

    tokenizer, model, examples = tiny.make_tokenizer(template=FORGETFUL), reference.load(folder), []
    for row in rows:
        for (ids, mask), reply in zip(split_by_turn(tokenizer, row["messages"]), row["messages"][1::2], strict=True):
            examples.append((torch.tensor(ids), torch.tensor(mask) * row["weight"] * reply.get("weight", 1)))
    alone = [reference.mean_loss(model, [example]).item() for example in examples if example[1].any()]
    assert sorted(tiny.visits(run)["loss"].tolist()) == pytest.approx(sorted(alone), rel=1e-4)
    (loss := reference.mean_loss(model, examples)).backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
    torch.optim.AdamW(model.parameters(), lr=3e-3, weight_decay=0.1).step()
    total = float(sum(weights.sum() for _, weights in examples))
    expected = {"learning/loss": [loss.item()], "learning/grad_norm": [norm], "learning/total_weights": [total]}
    losses = [loss.item(), reference.mean_loss(model, examples).item()]
    reference.assert_matches(run, expected | {"eval/avg_loss": losses, "eval/total_weights": [total] * 2})
    line = run.metrics[1]
    assert line["perf/examples"] == 11 and (line["perf/computed_tokens"] < line["perf/tokens"]) == (family == "llama")


def test_a_resumed_run_has_the_rows_of_an_unbroken_one_in_later_epochs(finetune):
    settings = {"per_device_batch_size": 2, "enable_checkpointing": True, "eval_interval": -1}
    whole = finetune(run_name="whole", steps=7, **settings)
    killed = finetune(steps=4, **settings).path / "example_losses.bin"
    killed.write_bytes(tiny.visits(whole).tobytes()[:-5])  # As if it had gone on past its checkpoint, into mid-write.
    resumed = finetune(steps=7, **settings)
    assert tiny.learning(resumed) == tiny.learning(whole)
    assert tiny.visits(resumed).tolist() == tiny.visits(whole).tolist()
    with pytest.raises(sft.UserError, match="share_prefixes: True -> False"):
        finetune(steps=8, share_prefixes=False, **settings)
