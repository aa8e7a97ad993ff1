"""The model's own tokens and template, in training, generation and the export."""

import json
import shutil

import jax
import numpy as np
import peft
import pytest
import tokenizers
import torch
import transformers

import sft
from sft import preview
from sft.config import load_config, parse_arguments
from sft.config.paths import absolute, map_paths
from sft.setup.resolve import with_token_rows, with_weights
from sft.setup.weights import open_model
from sft.storage.stored import read_settings_file
from tests import reference, tiny
from tests.data.test_data import decoded, lines

ROW = {"prompt": "the old cat", "completion": "a dog sees 12 birds"}
ASKED = [{"role": "user", "content": ROW["prompt"]}]


@pytest.fixture
def folder(model_folder, tmp_path):
    return shutil.copytree(model_folder("llama"), tmp_path / "model")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_tokenizer_json_holds_whatever_class_is_named_and_the_export_tokenizes_alike(
    finetune, model_folder, tmp_path, family
):
    folder = shutil.copytree(model_folder(family), tmp_path / "model")
    edit(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")
    example, own = sft.preview_data(folder, [ROW])[0], tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert example["supervised"] == [ROW["completion"] + "<|end|>"]
    assert example["input_ids"] == own.encode(example["text"], add_special_tokens=False).ids
    finetune(model=folder, steps=1, eval_interval=-1, enable_checkpointing=True).export(tmp_path / "tuned")
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "tuned")
    assert exported.encode(example["text"], add_special_tokens=False) == example["input_ids"]


def test_a_tokenizer_that_loses_text_is_reported(read, folder):
    assert "decode back" not in read("a.jsonl", lines([ROW]), model=folder).report()
    edit(folder / "tokenizer.json", normalizer={"type": "Replace", "pattern": {"String": " "}, "content": ""})
    assert "do not decode back" in read("a.jsonl", model=folder).report()


def test_a_template_is_read_from_json(read, folder):
    expected, template = decoded(read("a.jsonl", lines([ROW]))), folder / "chat_template.json"
    (folder / "chat_template.jinja").unlink()
    template.write_text(json.dumps({"chat_template": tiny.TEMPLATE}))
    assert decoded(read("a.jsonl", model=folder)) == decoded(read("a.jsonl", chat_template_path=template)) == expected


def test_plain_names_the_shipped_template_even_beside_a_file_of_that_name(read, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "plain").write_text(tiny.TEMPLATE)
    assert map_paths({"chat_template_path": "plain"}, absolute) == {"chat_template_path": "plain"}
    assert "### Assistant:" in str(decoded(read("a.jsonl", lines([ROW]), chat_template_path="plain")))
    assert "### Assistant:" not in str(decoded(read("a.jsonl", chat_template_path="./plain")))


def test_template_variables_reach_training_generation_and_the_export_as_text(model_folder, finetune, tmp_path):
    hostile = '{{ 7 * 7 }}" %}\\ é'
    (template := tmp_path / "t.jinja").write_text("{{ motto }}{% if not loud %}!{% endif %}" + tiny.TEMPLATE)
    keys = {"chat_template_path": template, "chat_template_kwargs": {"motto": hostile, "loud": False}}
    assert sft.preview_data(model_folder("llama"), [ROW], **keys)[0]["text"].startswith(f"{hostile}!<s>")
    run = finetune(steps=1, enable_checkpointing=True, max_target_length=96, **keys)
    run.export(tmp_path / "tuned")
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "tuned")
    assert exported.apply_chat_template(ASKED, tokenize=False).startswith(f"{hostile}!<s>")
    assert exported.apply_chat_template(ASKED, tokenize=False, loud=True).startswith(f"{hostile}<s>")
    ids = exported.apply_chat_template(ASKED, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    expected = reference.load(tmp_path / "tuned").generate(ids, max_new_tokens=6, do_sample=False)[0, ids.shape[1] :]
    assert run.generate(ASKED, max_new_tokens=6) == exported.decode(expected)
    for arguments in ([str(run.path / "config.yml")], ["model=a/b", "chat_template_kwargs={loud: false}"]):
        assert load_config(parse_arguments(arguments, read_settings_file)).chat_template_kwargs["loud"] is False


@pytest.mark.parametrize(("family", "devices"), [("llama", 1), pytest.param("gemma2", 4, marks=pytest.mark.exhaustive)])
def test_lora_trains_an_untrained_stop_token_and_both_exports_keep_it(finetune, tmp_path, logs, family, devices):
    base, stop = tiny.make_model(family, pad_token_id=None), tiny.make_tokenizer().eos_token_id
    for table in (base.get_input_embeddings(), base.get_output_embeddings()):
        table.weight.data[stop] = 0
    base.save_pretrained(folder := tmp_path / "base")
    tiny.make_tokenizer().save_pretrained(folder)
    rows = tiny.write_jsonl(
        tmp_path / "rows.jsonl", [{"messages": [*ASKED, {"role": "assistant", "content": "dog"}]}] * 4
    )
    settings = {"model": folder, "train_file": rows, "eval_file": rows, "lora": True, "enable_checkpointing": True}
    finetune(devices, steps=20, learning_rate=0.02, **settings)
    run = finetune(devices, steps=60, learning_rate=0.02, **settings)
    assert "rows for <|end|> are untrained" in logs.text and run.generate(ASKED, max_new_tokens=9) == "dog"
    run.export(tmp_path / "merged")
    run.export(tmp_path / "adapter", merge=False)
    merged = reference.load(tmp_path / "merged")
    for model in (merged, peft.PeftModel.from_pretrained(reference.load(folder), tmp_path / "adapter")):
        loss = reference.mean_loss(model, reference.encode(rows)).item()
        assert loss == pytest.approx(run.metrics[-1]["eval/avg_loss"], rel=1e-3)
    changed = (merged.get_output_embeddings().weight != base.get_output_embeddings().weight).any(dim=1)
    assert torch.nonzero(changed).flatten().tolist() == [stop]


def test_trained_rows_change_the_logits_of_a_bfloat16_table(tmp_path, use_devices):
    use_devices(1)
    folder = tiny.save_model("llama", tmp_path, torch.bfloat16)
    spec = with_token_rows(with_weights(tiny.run_spec({"model": folder, "lora.enable_lora": True})), (5, 9))
    model, rng = open_model(spec), np.random.default_rng(0)
    hidden, rows = (rng.standard_normal((*size, model.spec.hidden_size), np.float32) for size in [(1, 3), (2,)])
    model.lm_head_rows.set_raw_value(rows)
    with spec.train_layout.active():
        wide_hidden, table = map(np.asarray, jax.jit(type(model).output_factors)(model, hidden))
    expected = reference.load(folder).lm_head.weight.detach().numpy()
    expected[[5, 9]] += rows
    assert table.dtype == "bfloat16"
    np.testing.assert_allclose(wide_hidden @ np.float32(table).T, hidden @ expected.T, atol=1e-5)


def test_terminal_escapes_in_the_data_are_shown_escaped(model_folder, tmp_path, capsys):
    hostile = "\x1b]0;title\x07\x9b2J\r"
    for row, code in [({"prompt": hostile, "completion": hostile, "a" + hostile + "b": 1}, 0), ({hostile + "b": 1}, 2)]:
        keys = {"model": model_folder("llama"), "train_file": tiny.write_jsonl(tmp_path / "a.jsonl", [row])}
        assert preview.main(tiny.arguments(keys)) == code
        shown = "".join(capsys.readouterr())
        assert "\\x1b]0;title\\x07" in shown and not set(shown) & set("\x1b\x07\x9b\r")
