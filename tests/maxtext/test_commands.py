"""The sets of keys that the SFT commands of MaxText's docs and TPU smoke scripts have, at a tiny size."""

import shlex

import datasets
import numpy as np
import pytest

import sft
from sft import train
from sft.config import load_config, parse_arguments
from tests import tiny

STORAGE = "checkpoint_storage_use_zarr3=False checkpoint_storage_use_ocdbt=False"
LORA = "lora.enable_lora=True lora.lora_rank=16 lora.lora_alpha=32.0"
COMMANDS = {
    "tutorial": "hf_path=HuggingFaceH4/ultrachat_200k train_data_columns=\"['messages']\" profiler=xplane",
    "smoke": f"scan_layers=false enable_single_controller=True {STORAGE} remat_policy=full weight_dtype=bfloat16 "
    "dtype=bfloat16 opt_type=sgd max_target_length=256",
    "lora": f"{LORA} enable_nnx=True pure_nnx_decoder=True scan_layers=true hardware=gpu metrics_file=metrics.txt",
    "native": "hf_path=parquet hf_train_files=HuggingFaceH4/ultrachat_200k/data/train_sft-* dataset_type=hf "
    "async_checkpointing=False sparse_matmul=True megablox=True max_prefill_predict_length=1024 grain_worker_count=0 "
    "sharding_tolerance=0.05 checkpoint_storage_concurrent_gb=30 float32_qk_product=True float32_logits=True",
}


def config_of(command):
    return load_config(parse_arguments(["model_name=llama3.1-8b", *shlex.split(command)]))


def test_maxtexts_names_for_data_are_ours_and_a_key_that_is_not_followed_says_so(logs):
    assert config_of(COMMANDS["tutorial"]).train_split == "train_sft"
    native = config_of(COMMANDS["native"] + " train_split=train_sft hf_eval_split=test hf_eval_files=test-*")
    assert (native.hf_path, native.train_file[-11:], native.eval_file) == (None, "train_sft-*", "test-*")
    assert config_of(r"attention=\'dot_product\'").attention == "dot_product"
    logs.clear()
    assert config_of(COMMANDS["smoke"]).opt_type == "sgd" and config_of(COMMANDS["lora"]).lora.lora_rank == 16
    warned = [record.message.partition("=")[0] for record in logs.records if record.levelname == "WARNING"]
    assert warned == ["enable_single_controller", "hardware", "metrics_file"]
    with pytest.raises(sft.UserError, match="Use train_file, or set hf_path to parquet"):
        config_of("hf_path=owner/name hf_train_files=train-*")


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_trains(name, keys_of, tmp_path, monkeypatch, use_devices):
    """Folders here have the names of the model and of the data set."""
    use_devices(1)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    keys = keys_of("llama3-scanned")
    (tmp_path / "llama3.1-8b").symlink_to(keys["model"])
    (data := tmp_path / "HuggingFaceH4/ultrachat_200k/data").mkdir(parents=True)
    datasets.Dataset.from_list(tiny.conversations(8, seed=0)).to_parquet(data / "train_sft-00000-of-00001.parquet")
    common = "run_name=run base_output_directory=out model_name=llama3.1-8b per_device_batch_size=1 steps=2"
    command = f"{common} load_parameters_path={keys['load_parameters_path']}/0/items {COMMANDS[name]}"
    assert train.main(shlex.split(command)) == 0
    losses = tiny.column(sft.open_run("out/run"), "learning/loss")
    assert len(losses) == 2 and np.isfinite(losses).all()
