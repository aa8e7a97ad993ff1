"""`load_parameters_path`, on checkpoints that the real MaxText wrote: see write_fixtures.py."""

import json
import math
import shutil

import numpy as np
import pytest
import tensorstore
import tokenizers
import torch
import transformers
from etils import epath
from hypothesis import given
from hypothesis import strategies as st

import sft
from sft.hf.changes import common_name
from sft.models.families.gemma import GEMMA3_IN_MAXTEXT
from sft.models.families.maxtext import Stored
from sft.models.maxtext_format import Place
from sft.setup.load import download_base, with_tower
from sft.setup.settings import for_training
from sft.setup.weights import load_base
from sft.storage import remote
from tests import reference, tiny, vision
from tests.maxtext import cases


def files_of(keys):
    return download_base(for_training(keys).config).files


@pytest.mark.parametrize("fixture", cases.CONVERTED)
def test_a_converted_checkpoint_gives_back_the_tensors_that_went_in(fixture, keys_of, folder_of):
    read, original = files_of(keys_of(fixture)), files_of({"model": folder_of(fixture.partition("-")[0], True)})
    read, original = (
        {common_name(name): np.float32(files.values(x)) for name, x in (files.tensors | files.others).items()}
        for files in (read, original)
    )
    assert read.keys() == original.keys()
    for name, expected in original.items():
        np.testing.assert_allclose(read[name], expected, rtol=1e-6, err_msg=name)


@pytest.mark.parametrize("fixture", tiny.in_ci(cases.CONVERTED, "llama3-scanned"))
def test_a_converted_checkpoint_gives_the_logits_of_transformers(fixture, keys_of):
    expected = cases.transformers_logits(cases.make_model(fixture.partition("-")[0]))
    print(fixture, gap := np.abs(cases.our_logits(keys_of(fixture)) - expected).max())
    assert gap < 1e-4


@pytest.mark.parametrize("fixture", ["gemma2-finetune", "llama2-pretrain"])
def test_a_trained_checkpoint_gives_the_logits_of_maxtext(fixture, keys_of, written):
    """MaxText has trained Gemma 2 with the converter's scale of the queries, so here that scale must stay."""
    expected = np.load(written / fixture / "logits.npy")[:, : cases.SHAPE["vocab_size"]]
    untrained = cases.transformers_logits(cases.make_model(fixture.partition("-")[0]))
    print(fixture, gap := np.abs(cases.our_logits(keys_of(fixture)) - expected).max())
    assert gap < 1e-4 < 0.05 < np.abs(untrained - expected).max()


@given(st.data(), st.sampled_from([None, 0, 1]), st.booleans(), st.booleans())
def test_any_region_of_a_tensor_is_decoded_from_its_own_part_of_the_array(data, heads_axis, has_experts, is_scanned):
    stored = Stored("kernel", heads_axis=heads_axis, offset=1.0)
    place = Place("kernel", stored, (12, 8), 4, heads_axis == 0, 0.5, (2, 3) * has_experts, (1, 2) * is_scanned)
    tensor, array = np.arange(96, dtype=np.float32).reshape(12, 8), np.full(place.array_shape, np.nan, np.float32)
    array[place.index()] = place.encode(tensor)
    edges = [data.draw(st.sets(st.integers(0, size), min_size=2, max_size=2)) for size in tensor.shape]
    region = tuple(slice(*sorted(pair)) for pair in edges)
    np.testing.assert_array_equal(place.decode(array[place.index(region)], region), tensor[region])


@pytest.mark.parametrize(
    ("fixture", "mesh"),
    [
        ("llama3-scanned", {"ici_tensor_parallelism": 4}),  # Splits the keys' heads.
        ("gemma3-scanned", {"ici_tensor_parallelism": 2}),
        ("qwen3_moe-scanned", {"ici_expert_parallelism": 2, "ici_tensor_parallelism": 2}),
        ("gemma3_vision-unscanned", {"ici_tensor_parallelism": 2, "freeze_vision_encoder_params": False}),
        ("mixtral-unscanned", {"ici_expert_parallelism": 4}),
    ],
)
def test_every_mesh_gets_the_same_weights(fixture, mesh, keys_of, folder_of):
    original = {"model": folder_of(fixture.partition("-")[0], True)}
    read, expected = (load_base(cases.spec_of(keys | mesh, 4)).variables() for keys in (keys_of(fixture), original))
    for key, variable in expected.items():
        values = np.asarray(read[key].get_raw_value(), np.float32)
        np.testing.assert_allclose(values, variable.get_raw_value(), rtol=1e-6, err_msg=str(key))


def test_added_tokens_get_the_mean_row_and_not_maxtexts_padding(keys_of, folder_of, tmp_path):
    vocabulary = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(40)}, "0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=vocabulary, eos_token="2").save_pretrained(tmp_path)
    added = {"tokenizer_path": tmp_path, "add_tokens": ["<new>"]}
    models = keys_of("gemma2-scanned"), {"model": folder_of("gemma2", True)}
    read, expected = (np.asarray(load_base(cases.spec_of(keys | added)).embedding.get_raw_value()) for keys in models)
    assert len(read) == 41 and read[40].any()
    np.testing.assert_allclose(read, expected, atol=1e-7)


def test_a_shard_needs_only_its_own_chunks_and_a_missing_chunk_is_damage(keys_of, written, tmp_path):
    copy = shutil.copytree(written / "qwen3-unscanned", tmp_path / "copy")
    (copy / "0/items/params.params.decoder.layers_0.mlp.wi_0.kernel/1.0").unlink()  # The second half of the inputs.
    name, whole = "model.layers.0.mlp.gate_proj.weight", files_of(keys_of("qwen3-unscanned"))
    files = files_of(keys_of("qwen3-unscanned") | {"load_parameters_path": copy})
    (shard,) = files.region_reader([name])([(name, np.s_[0:8, 0:12])])
    np.testing.assert_array_equal(shard, whole.read(name)[:, :12])
    with pytest.raises(sft.UserError, match="is damaged"):
        files.read(name)


def test_a_chunk_that_holds_many_layers_is_fetched_once(keys_of):
    def fetched(read):
        def total():
            (metric,) = tensorstore.experimental_collect_matching_metrics("/tensorstore/kvstore/ocdbt/read", True)[:1]
            return metric["values"][0]["value"]

        before = total()
        list(read())
        return total() - before

    files = files_of(keys_of("qwen3_moe-scanned"))
    names = [name for name in files.tensors if name.endswith("up_proj.weight")]
    halves = [(name, np.s_[0:8, start : start + 12]) for name in names for start in (0, 12)]
    one_expert_of_each_chunk = [halves[0], halves[-1]]
    least = fetched(lambda: files.region_reader(names)(one_expert_of_each_chunk))
    assert 0 < least == fetched(lambda: files.region_reader(names)(halves)) == fetched(lambda: map(files.read, names))


def test_the_path_may_be_the_tree_its_step_or_a_bucket_and_the_layout_is_no_part_of_the_digest(
    keys_of, written, monkeypatch
):
    monkeypatch.setattr(remote, "open_url", lambda url: epath.Path(written / url.removeprefix("gs://bucket/")))
    keys = keys_of("llama3-scanned")
    paths = [written / "llama3-scanned/0", f"{written}/llama3-unscanned/0/items/", "gs://bucket/llama3-scanned/0/items"]
    assert {files_of(keys | {"load_parameters_path": path}).digest() for path in paths} == {files_of(keys).digest()}
    assert files_of(keys | {"rope_type": "default"}).digest() != files_of(keys).digest()
    assert files_of(keys_of("llama2-pretrain")).digest() != files_of(keys_of("llama2-scanned")).digest()


@pytest.mark.parametrize(("folder", "interleaved"), [("Llama-3.1-8B", True), ("Llama-3.3-70B-Instruct", False)])
def test_rope_follows_the_models_name_as_in_maxtext(folder, interleaved, keys_of, tmp_path):
    keys = keys_of("llama3-scanned")
    model = shutil.copytree(keys["model"], tmp_path / folder)
    assert files_of(keys | {"model": model}).layout.interleaved == interleaved


@pytest.mark.parametrize(("written_as", "implied"), [("llama3.1", "default"), ("default", "llama3.1")])
def test_trained_queries_in_another_order_than_the_model_implies_are_refused(written_as, implied, tmp_path):
    rope = {"rope_type": "default"} if implied == "default" else tiny.FAMILIES["llama"]["rope_parameters"]
    model = tiny.make_model("llama", head_dim=128, rope_parameters=rope | {"rope_theta": 100.0})
    for is_trained in (False, True):
        for layer in model.model.layers if is_trained else ():  # As in trained models, norms follow the frequency.
            layer.self_attn.q_proj.weight.data *= torch.linspace(1, 6, 64).repeat(8)[:, None]
        model.save_pretrained(folder := tmp_path / f"model-{is_trained}")
        cases.write({"model": folder, "rope_type": written_as}, output := tmp_path / f"export-{is_trained}")
        keys = {"model": folder, "load_parameters_path": output}
        assert files_of(keys).layout.rope_type == written_as
        (output / "0/_CHECKPOINT_METADATA").unlink()  # MaxText's own do not record it.
        if not is_trained:
            assert files_of(keys).layout.rope_type == implied
    with pytest.raises(sft.UserError, match=f"written with rope_type={written_as}, but .* implies rope_type={implied}"):
        files_of(keys)
    assert files_of(keys | {"rope_type": written_as}).layout.rope_type == written_as


@pytest.mark.parametrize(
    ("fixture", "changes", "message"),
    [
        ("llama2-scanned", {"model_type": "olmo2"}, "model_type olmo2 are not covered. These are: gemma2, "),
        ("llama2-scanned", {"attention_bias": True}, "have no self_attn.k_proj.bias"),
        ("llama2-scanned", {"num_hidden_layers": 3}, r"has shape \(8, 2, 24\), and not \(8, 3, 24\)|has shape \(24, 2"),
        ("llama3-unscanned", {"num_hidden_layers": 1}, "has unused arrays: decoder.layers_1."),
        ("llama3-scanned", {"vocab_size": 40}, "has 384 tokens, and model=.* has 40"),
        ("mistral-scanned", {"vocab_size": 48}, "has 40 tokens, and model=.* has 48"),
        ("mixtral-scanned", {"model_type": "mistral"}, "lacks arrays: decoder.layers.mlp."),
        ("qwen3-scanned", {"tie_word_embeddings": False}, "lacks arrays: decoder.logits_dense.kernel"),
        ("qwen3_moe-scanned", {"mlp_only_layers": [1]}, "cannot mix dense layers"),
        ("gemma2-scanned", {"num_hidden_layers": 3, "layer_types": None}, "in pairs, and there are 3"),
        ("qwen3-finetune", {}, "holds LoRA adapters"),
    ],
)
def test_what_does_not_fit_is_refused_by_name_before_the_data_is_read(fixture, changes, message, keys_of, tmp_path):
    keys = keys_of(fixture)
    config = json.loads((keys["model"] / "config.json").read_text()) | changes
    (tmp_path / "config.json").write_text(json.dumps(config))
    (unreadable := tmp_path / "data.jsonl").write_text("{")
    with pytest.raises(sft.UserError, match=f"load_parameters_path.*({message})"):
        sft.finetune(**keys | {"model": tmp_path}, train_file=unreadable, base_output_directory=tmp_path / "runs")


def test_a_path_that_names_no_one_checkpoint_is_refused_with_the_way_out(keys_of, written, folder_of, tmp_path):
    for step in ("9", "10"):
        shutil.copytree(written / "llama2-scanned/0", tmp_path / "two" / step)
    (run := tmp_path / "run").mkdir()
    for name in ("config.yml", "metrics.jsonl"):
        (run / name).touch()
    for path, message in {
        tmp_path / "none": "there is no Orbax checkpoint there",
        tmp_path / "two": "holds 2 steps. Name one, such as the last: .*10/items",
        folder_of("llama2", True): "is a Hugging Face model",
        run / "checkpoints/5/model_params": f"start from that with model={run}",
        "s3://bucket/0/items": "a URL of the form gs://",
    }.items():
        with pytest.raises(sft.UserError, match=message):
            files_of(keys_of("llama2-scanned") | {"load_parameters_path": path})
    with pytest.raises(sft.UserError, match="load_parameters_path and weights=random"):
        for_training(keys_of("llama2-scanned") | {"weights": "random"})


def test_gemma3s_text_model_is_read_under_its_multimodal_config_and_gets_back_its_last_rows(
    keys_of, tmp_path, monkeypatch
):
    monkeypatch.setitem(GEMMA3_IN_MAXTEXT.vocab_sizes, 56, 48)  # As 262,208 rows become 262,144.
    config = cases.make_model("gemma3").config
    config.vocab_size = 56
    transformers.Gemma3Config(text_config=config).save_pretrained(tmp_path)
    keys = keys_of("gemma3-scanned")
    spec = cases.spec_of(keys | {"model": tmp_path, "ici_tensor_parallelism": 4}, 4)
    table = np.asarray(load_base(spec).embedding.get_raw_value())
    np.testing.assert_array_equal(table[:40], files_of(keys).read("model.embed_tokens.weight"))
    assert len(table) == 56 and not table[40:].any()
    assert not spec.base.is_wrapped and spec.base.published_config["architectures"] == ["Gemma3ForCausalLM"]
    with pytest.raises(sft.UserError, match=r"load_parameters_path=.* holds no vision tower"):
        with_tower(spec.base, spec.config)


@pytest.mark.exhaustive
def test_training_all_weights_has_pytorchs_losses(finetune, keys_of, folder_of, chats, eval_chats):
    run = finetune(4, **keys_of("llama3-scanned"), ici_tensor_parallelism=2)
    reference.assert_matches(run, reference.full(folder_of("llama3", True), chats, eval_chats))


@pytest.mark.parametrize("lora", tiny.in_ci([{}, {"lora_weight_qtype": "int8", "use_dora": True}], {}), ids=str)
def test_a_lora_run_on_a_checkpoint_is_exported_and_keeps_to_its_base(
    lora, finetune, keys_of, written, eval_chats, tmp_path
):
    base = shutil.copytree(written / "llama3-scanned", tmp_path / "base")
    keys = keys_of("llama3-scanned") | {"load_parameters_path": base, "enable_checkpointing": True}
    run = finetune(**keys, lora={"enable_lora": True} | lora, learning_rate=0.03)
    before, after = tiny.column(run, "eval/avg_loss")
    assert not math.isclose(before, after, rel_tol=1e-3)

    moved = base.rename(tmp_path / "moved")
    with pytest.raises(sft.UserError, match="say where it is now"):
        run.export(tmp_path / "tuned")
    with pytest.raises(sft.UserError, match="is not the base that"):
        run.export(tmp_path / "tuned", load_parameters_path=moved, rope_type="default")
    assert run.export(tmp_path / "tuned", load_parameters_path=moved) < 1e-4
    loss = reference.mean_loss(reference.load(tmp_path / "tuned"), reference.encode(eval_chats)).item()
    assert loss == pytest.approx(after, rel=1e-4)


@pytest.mark.exhaustive
def test_such_a_run_resumes_and_loads_and_its_adapter_names_no_other_base(finetune, keys_of, eval_chats, tmp_path):
    keys = keys_of("llama3-scanned") | {"enable_checkpointing": True, "lora": True, "learning_rate": 0.03}
    whole = finetune(**keys, run_name="whole")
    finetune(**keys, steps=1)
    resumed = finetune(**keys | keys_of("llama3-unscanned"))
    assert tiny.column(resumed, "learning/loss") == pytest.approx(tiny.column(whole, "learning/loss"), rel=1e-6)
    with pytest.raises(sft.UserError, match="whose weights load_parameters_path would replace"):
        finetune(**keys | {"model": whole.path}, run_name="second")

    whole.export(adapter := tmp_path / "adapter", merge=False)
    with pytest.raises(sft.UserError, match="names no base model"):
        sft.load(adapter)
    base = keys_of("llama3-scanned")
    on_base = sft.load(base.pop("model"), **base, lora={"lora_restore_path": adapter})
    for model in (sft.load(whole), on_base):
        loss = model.evaluate(eval_file=eval_chats)["eval/avg_loss"]
        assert loss == pytest.approx(tiny.column(whole, "eval/avg_loss")[-1], rel=1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("freeze", [True, False])
def test_gemma3_trains_on_images_from_a_checkpoint_with_a_tower_and_exports_it(freeze, finetune, tmp_path):
    model = vision.save_model("gemma3", tmp_path / "model")
    chats = vision.write_chats(tmp_path, vision.conversations())
    keys = {"train_file": chats, "eval_file": chats, "freeze_vision_encoder_params": freeze, "max_target_length": 128}
    first = finetune(**keys, model=model, enable_checkpointing=True, run_name="first")
    first.export(tmp_path / "maxtext", format="maxtext")
    second = finetune(**keys, model=model, load_parameters_path=tmp_path / "maxtext", enable_checkpointing=True)
    losses = [tiny.column(run, "eval/avg_loss") for run in (first, second)]
    assert losses[1][0] == pytest.approx(losses[0][1], rel=1e-4) != losses[0][0]
    second.export(tmp_path / "tuned")
    loader = transformers.AutoModelForImageTextToText
    _, loading = loader.from_pretrained(tmp_path / "tuned", output_loading_info=True)
    assert not loading["missing_keys"] and not loading["unexpected_keys"]
