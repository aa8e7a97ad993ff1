import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from jaxlib import xla_client

from scripts import write_key_reference
from sft import train
from sft.config import parse_arguments
from sft.setup.settings import for_training
from sft.training.optimizer import learning_rate_schedule
from tests import tiny


def load(*arguments):
    return for_training(parse_arguments(arguments)).config


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("learning_rte=1", "Did you mean learning_rate?"),
        ("lora_rank=4", "Did you mean lora.lora_rank?"),
        ("lora=true", "Did you mean lora.enable_lora=true?"),
        ("fused_qkv=true", "fused_qkv is a MaxText key"),
        ("quantization=int8", "quantization is a MaxText key"),
        ("steps=many", "steps=many"),
        ("lora.lora_rank=0", "lora.lora_rank=0"),
        ("learning_rate=nan", "learning_rate=nan"),
        ("eval_interval=0", "eval_interval=0"),
        ("--steps=3", "such as steps=3"),
        ("missing.yml", "missing.yml: No such file"),
        ("train_file=", "train_file is empty"),
        ("train_file=a.jsonl eval_interval=5", "needs eval data"),
        ("train_file=nowhere.jsonl", "train_file=nowhere.jsonl: no such file"),
        ("train_file=a.jsonl dataset_type=synthetic", "Give only one"),
        ("model=gemma-2b", "Did you mean gemma2-2b?"),
        ("model=some/model", "https://huggingface.co/some/model and then run `hf auth login`"),
        ("lora.enable_lora=true lora.lora_module_path=nothing", "matches none of"),
        ("enable_rampup_batch_size=true per_device_batch_size=5", "per_device_batch_size_start=4"),
    ],
)
def test_a_mistake_exits_2_with_one_message_and_leaves_no_folder(arguments, message, capsys, tmp_path):
    assert train.main(["model=smollm2-135m", f"base_output_directory={tmp_path}", *arguments.split()]) == 2
    output = capsys.readouterr()
    assert message in output.err and not output.out
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_command_line_overrides_a_file_and_text_stays_text(tmp_path, encoding):
    text = "model_name: a/b\r\nrun_name: 007\r\nlearning_rate: 1e-4\r\nsteps: 5\r\nlora:\r\n  enable_lora: True\r\n"
    (tmp_path / "run.yml").write_bytes(text.encode(encoding))
    config = load("steps=7", str(tmp_path / "run.yml"), "lora.lora_rank=4")
    assert (config.model, config.run_name, config.learning_rate, config.steps) == ("a/b", "007", 1e-4, 7)
    assert (config.lora.enable_lora, config.lora.lora_rank) == (True, 4)


def test_the_same_settings_find_the_same_folder():
    assert load("model=a/b", "steps=3").run_name == load("steps=3", "model_name=a/b", "check_memory=false").run_name
    assert load("model=a/b", "steps=3").run_name != load("model=a/b", "steps=4").run_name


def test_the_demo_evaluates_and_yields_to_the_user():
    assert load("model=a/b").evaluates
    assert load("model=a/b", "num_epoch=2").steps is None
    assert not load("model=a/b", "eval_interval=-1").evaluates


def test_a_typo_and_a_preview_load_no_jax_and_need_no_unicode_locale(model_folder, tmp_path):
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"text": "Café"}])
    code = (
        "import sys, sft, sft.train, sft.preview; assert sft.train.main(['stpes=1']) == 2; "
        f"assert sft.preview.main(['model={model_folder('llama')}', 'train_file={rows}']) == 0; "
        "assert 'jax' not in sys.modules"
    )
    env = os.environ | {"PYTHONIOENCODING": "ascii"}
    result = subprocess.run([sys.executable, "-c", code], cwd=tiny.ROOT, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_a_command_trains_without_importing_an_installed_torch(keys):
    code = "import sys, sft.train; assert sft.train.main() == 0 and 'torch' not in sys.modules"
    command = [sys.executable, "-c", code, *tiny.arguments(keys | {"steps": 1, "report_prompts": 1})]
    result = subprocess.run(command, cwd=tiny.ROOT, env=os.environ | {"JAX_NUM_CPU_DEVICES": "1"}, capture_output=True)
    assert result.returncode == 0 and b"no answers" not in result.stderr, result.stderr


def test_planning_imports_no_installed_torch(model_folder):
    code = "import sys, sft.plan; assert sft.plan.main() == 0 and 'torch' not in sys.modules"
    command = [sys.executable, "-c", code, f"model={model_folder('llama')}", "max_target_length=16", "eval_interval=-1"]
    subprocess.run(command, cwd=tiny.ROOT, env=os.environ | {"JAX_NUM_CPU_DEVICES": "1"}, check=True)


def test_the_cosine_schedule_is_that_of_transformers_ending_on_the_last_step():
    ours = learning_rate_schedule(load("model=a/b", "learning_rate=1", "warmup_steps_fraction=0.2"), 20)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    theirs = transformers.optimization.get_cosine_with_min_lr_schedule_with_warmup(optimizer, 4, 19, min_lr_rate=0.1)
    np.testing.assert_allclose([ours(i) for i in range(20)], [theirs.lr_lambdas[0](i) for i in range(20)], atol=1e-6)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("lr_schedule_type=constant", [1] * 6),
        ("lr_schedule_type=wsd warmup_steps_fraction=0.34 wsd_decay_steps_fraction=0.34", [0, 0.5, 1, 1, 0.55, 0.1]),
        ("lr_schedule_type=cosine warmup_steps_fraction=0", [1]),
        ("lr_schedule_type=wsd warmup_steps_fraction=0", [1]),
        ("train_file=a.csv", [0.1, 0.2, 0.1]),
        ("train_file=a.csv lr_schedule_type=wsd", [0, *np.arange(2, 11) / 10, 1, 1, 1, 0.1]),
    ],
)
def test_other_schedules(arguments, expected):
    schedule = learning_rate_schedule(load("model=a/b", "learning_rate=1", *arguments.split()), len(expected))
    assert [float(schedule(i)) for i in range(len(expected))] == pytest.approx(expected)


@pytest.mark.parametrize("name", [None, "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"])
def test_a_command_takes_most_of_a_gpu_unless_told_otherwise(monkeypatch, name):
    monkeypatch.setattr(os, "environ", {name: "0.5"} if name else {})
    monkeypatch.setattr(sys, "argv", ["sft.train", "--help"])
    assert train.main() == 0
    assert xla_client.generate_pjrt_gpu_plugin_options()["memory_fraction"] == (0.5 if name else 0.9)


def test_the_key_reference_is_current():
    assert write_key_reference.PAGE.read_text() == write_key_reference.page(), "run scripts/write_key_reference.py"
