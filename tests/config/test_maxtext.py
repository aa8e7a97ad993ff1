"""Command lines as MaxText's users write them."""

import json

import datasets
import numpy as np
import pytest
import torch
import transformers

import sft
from sft import train
from sft.config import LoraConfig, load_config, parse_arguments
from sft.config.presets import presets
from sft.models import lora
from sft.models.families import read_architecture
from sft.training.optimizer import learning_rate_schedule
from tests import tiny

ATTENTION, MLP = {f"self_attn/{x}_proj" for x in "qkvo"}, {f"mlp/{x}_proj" for x in ("gate", "up", "down")}
# Every kind of key and value that MaxText's sft.yml has.
SFT_YML = """
base_config: "base.yml"
use_sft: true
use_tunix_gradient_accumulation: true
learning_rate: 2.e-5
lora: {enable_lora: false, lora_rank: 0, lora_alpha: 0.0, lora_module_path: "", lora_weight_qtype: null,
       lora_tile_size: null, lora_restore_path: ""}
dataset_type: hf
hf_path: 'some/chats'
train_split: 'train_sft'
hf_eval_split: 'test_sft'
train_data_columns: ['messages']
eval_data_columns: ['messages']
"""


def load(*arguments):
    return load_config(parse_arguments(arguments))


@pytest.mark.parametrize(
    ("name", "repo", "billions"),
    [
        ("llama3.1-8b-Instruct", "meta-llama/Llama-3.1-8B-Instruct", 8.03),
        ("LLAMA3.1-70B", "meta-llama/Llama-3.1-70B", 70.55),
        ("llama2-7b", "meta-llama/Llama-2-7b-hf", 6.74),
        ("gemma3-4b", "google/gemma-3-4b-it", 3.88),
        ("qwen2.5-7b", "Qwen/Qwen2.5-7B-Instruct", 7.62),
        ("Qwen3-8B", "Qwen/Qwen3-8B", 8.19),
        ("qwen3-235b-a22b", "Qwen/Qwen3-235B-A22B-Thinking-2507", 235.09),
        ("deepseek3-671b", "deepseek-ai/DeepSeek-V3", 671.03),
    ],
)
def test_a_model_name_of_maxtext_is_a_preset_of_the_published_size(name, repo, billions):
    preset = presets()[load(f"model_name={name}").model]
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(**json.loads(json.dumps(preset.hf_config)))
        size = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    assert (preset.repo, round(size / 1e9, 2)) == (repo, billions)


@pytest.mark.parametrize("name", ["qwen3-8b", "Qwen3-0.6B"])
def test_a_local_folder_is_not_hidden_by_a_preset_name(model_folder, tmp_path, monkeypatch, name):
    (tmp_path / name).symlink_to(model_folder("llama"))
    monkeypatch.chdir(tmp_path)
    assert sft.preview_data(name)[0]["text"].startswith("<s><|turn|>")


def test_keys_that_ask_for_what_is_done_anyway_are_listed_once_and_change_nothing(logs):
    same = ["use_sft=true", "scan_layers=True", "enable_nnx=1", "tokenizer_type=huggingface", "megablox=false"]
    assert load("model=a/b", *same) == load("model=a/b", "eval_per_device_batch_size=0.0")
    (line,) = logs.messages
    assert all(word.partition("=")[0] in line for word in same)


def test_another_value_is_refused_with_every_such_key_named():
    others = ["capacity_factor=1", "tokenizer_type=tiktoken", "load_full_state_path=/ckpt/0/items", "muon_beta=0.9"]
    with pytest.raises(sft.UserError) as refusal:
        load("model=a/b", "use_sft=true", *others)
    lines = str(refusal.value).splitlines()
    assert [line.split()[0].partition("=")[0] for line in lines] == [word.partition("=")[0] for word in others]


def test_maxtexts_config_file_takes_the_tutorials_overrides_or_a_file_of_ours(tmp_path):
    (file := tmp_path / "sft.yml").write_text(SFT_YML)
    plain = load(str(file), "model_name=gemma3-4b")
    assert (plain.hf_path, plain.learning_rate, plain.lora) == ("some/chats", 2e-5, LoraConfig())
    adapted = load(
        str(file), "model_name=gemma3-4b", "lora.enable_lora=True", "lora.lora_rank=16", "lora.lora_alpha=32.0"
    )
    assert (adapted.lora.lora_rank, adapted.lora.alpha) == (16, 32)
    own = load(str(file), "model_name=gemma3-4b", "train_file=chats.jsonl")
    assert (own.train_file, own.hf_path, own.has_eval_data) == ("chats.jsonl", None, False)


def test_the_lora_tutorials_command_trains(model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (folder := tmp_path / "set/main").mkdir(parents=True)
    rows = [{"question": "why", "answer": "the cat", "q": "then", "a": "a dog eats a stone"}] * 4
    for split in ("train", "test"):
        tiny.write_jsonl(folder / f"{split}.jsonl", rows)
    command = (
        f"run_name=run base_output_directory={tmp_path} model_name={model_folder('llama')} hf_path={folder.parent} "
        "train_split=train hf_data_dir=main train_data_columns=['question','answer'] steps=1 per_device_batch_size=1 "
        "max_target_length=64 learning_rate=3e-6 enable_nnx=True pure_nnx_decoder=True lora.enable_lora=True "
        "lora.lora_rank=16 lora.lora_alpha=32.0 hf_eval_split=test eval_data_columns=[q,a]"
    )
    assert train.main(command.split()) == 0
    example = sft.open_run(tmp_path / "run").answers["examples"][0]
    assert example["reference"] == "a dog eats a stone"


@pytest.mark.parametrize("warmup", [0, 4])
def test_the_linear_schedule_is_that_of_transformers(warmup):
    config = load("model=a/b", "learning_rate=1", "lr_schedule_type=linear", f"warmup_steps_fraction={warmup / 20}")
    theirs = transformers.get_linear_schedule_with_warmup(torch.optim.SGD([torch.zeros(1)], lr=1), warmup, 20)
    ours = learning_rate_schedule(config, 20)
    np.testing.assert_allclose([ours(i) for i in range(20)], [theirs.lr_lambdas[0](i) for i in range(20)], atol=1e-6)


@pytest.mark.parametrize(
    ("preset", "pattern", "expected"),
    [
        ("qwen3-8b", "decoder/layers/.*(self_attention/(query|key|value|out)|mlp/(wi_0|wi_1|wo))", ATTENTION | MLP),
        ("mistral-7b", "decoder/layers/.*attention/(query|key|value|out)", ATTENTION),
        ("gemma3-4b", "decoder/scanned_blocks/layers.*/mlp/(wi_0|wi_1|wo)", MLP),
        ("gemma2-2b", "decoder/(scanned_blocks|layers)/(mlp_local|mlp_global)/(wi_0|wi_1|wo)", MLP),
        ("gemma2-2b", "decoder/layers/self_attention_(local|global)/(query|key|value|out)", ATTENTION),
        ("gemma2-2b", "decoder/layers/self_attention_local/query", {"self_attn/q_proj (local, dense)"}),
        (
            "deepseek3-tiny",
            "decoder/(dense_layers|moe_stack)/(self_attention/(wkv_a|wq_b)|(mlp|shared_experts)/wo)",
            {"self_attn/kv_a_proj_with_mqa", "self_attn/q_b_proj", "mlp/down_proj", "mlp/shared_experts/down_proj"},
        ),
    ],
)
def test_a_module_path_of_maxtext_picks_the_same_projections(preset, pattern, expected):
    family, spec = read_architecture(presets()[preset].hf_config, preset)
    assert set(lora.chosen_projections(spec, family, LoraConfig(lora_module_path=pattern))) == expected


@pytest.mark.exhaustive
def test_a_run_keeps_its_adapters_if_its_pattern_comes_to_match_more(finetune, model_folder, tmp_path, monkeypatch):
    settings = {"model": model_folder("gemma2"), "enable_checkpointing": True}
    settings["lora"] = {"enable_lora": True, "lora_module_path": "decoder/layers/(self_attention_local/query|mlp/wo)"}
    finetune(run_name="new", steps=1, **settings).export(tmp_path / "new", merge=False)
    with monkeypatch.context() as patch:
        patch.setattr(lora, "_maxtext_paths", lambda path, layer: [])
        finetune(steps=1, **settings)
    finetune(steps=2, **settings).export(tmp_path / "old", merge=False)

    def layers_with_query(name):
        modules = json.loads((tmp_path / name / "adapter_config.json").read_text())["target_modules"]
        return [int(module.split(".")[2]) for module in modules if module.endswith("q_proj")]

    assert (layers_with_query("new"), layers_with_query("old")) == ([0, 2, 4], [])
