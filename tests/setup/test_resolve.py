"""What is decided from keys and devices alone."""

import dataclasses

import huggingface_hub
import jax
import optax
import pytest

from sft.config.objects import Objects
from sft.errors import UserError
from sft.models.kernels import blas
from sft.setup import memory
from sft.setup.resolve import resolve
from sft.setup.settings import for_training
from tests import tiny


def test_resolving_downloads_and_allocates_nothing_and_the_result_is_frozen(monkeypatch):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", None)
    before = {id(array) for array in jax.live_arrays()}
    spec = tiny.run_spec({"model": "llama3.1-70b", "lora.enable_lora": True, "check_memory": False})
    assert not [array for array in jax.live_arrays() if id(array) not in before and array.nbytes > 1024]
    with pytest.raises(dataclasses.FrozenInstanceError):
        spec.options.dtype = "bfloat16"


@pytest.mark.parametrize(
    ("keys", "devices", "has_instructions", "expected"),
    [
        ({}, 1, True, "bfloat16"),
        ({"lora.enable_lora": True}, 1, True, "bfloat16"),
        ({}, 1, False, "float32"),
        ({}, 2, True, "float32"),
        ({"dtype": "float32"}, 1, True, "float32"),
        ({"cpu_matmul_dtype": "float32"}, 1, True, "float32"),
        ({"use_dpo": True}, 1, True, "float32"),
        ({"use_dpo": True, "dtype": "float32", "cpu_matmul_dtype": "bfloat16"}, 1, True, "bfloat16"),
        ({"cpu_matmul_dtype": "bfloat16"}, 1, False, "float32"),
    ],
)
def test_when_a_cpus_train_step_rounds(monkeypatch, keys, devices, has_instructions, expected):
    monkeypatch.setattr(blas, "has_bfloat16", lambda: has_instructions)
    settings = for_training({"model": "smollm2-135m", "train_file": __file__, "check_memory": False} | keys)
    options = resolve(settings, jax.devices()[:devices]).options
    assert (options.dtype, options.cpu_matmul_dtype) == ("float32", expected)


def test_the_estimate_counts_the_state_that_the_optimizer_really_has():
    settings = for_training({"model": "smollm2-135m", "remat_policy": "full", "check_memory": False})
    sgd, momentum, adamw = (
        resolve(settings, jax.devices(), objects=Objects(optimizer=own)).needed_memory
        for own in (optax.sgd(1), optax.sgd(1, 0.9), None)
    )
    shard_of_weights = 134_515_008 * 4 / len(jax.devices())
    assert (momentum - sgd, adamw - sgd) == pytest.approx((shard_of_weights, 2 * shard_of_weights), rel=1e-3)


@pytest.mark.parametrize(
    ("model", "gib", "advice"),
    [
        ("gemma2-2b", 22, "fits with lora.enable_lora=true"),
        ("gemma2-2b", 11, "weight_dtype=bfloat16"),
        ("gpt-oss-20b", 32, "lora.lora_weight_qtype=nf4"),
    ],
)
def test_a_run_that_cannot_fit_is_refused_offline_with_keys_that_do_fit(monkeypatch, use_devices, model, gib, advice):
    use_devices(1)
    monkeypatch.setattr(memory, "device_memory", lambda device: gib * 2**30)
    with pytest.raises(UserError, match=advice) as refusal:
        tiny.run_spec({"model": model})
    keys = dict(word.split("=") for word in str(refusal.value).partition("fits with ")[2].partition(" (")[0].split())
    assert tiny.run_spec({"model": model} | keys).needed_memory <= gib * 2**30


def test_nf4_quantizes_a_mixtures_experts_too(use_devices):
    use_devices(1)
    keys = {"model": "qwen3-30b-a3b", "lora.enable_lora": True, "check_memory": False, "remat_policy": "full"}
    whole, quantized = (tiny.run_spec(keys | {"lora.lora_weight_qtype": x}).needed_memory for x in (None, "nf4"))
    assert quantized < 0.4 * whole


@pytest.mark.parametrize(("rows", "policy"), [(1, "minimal"), (32, "full")])
def test_remat_is_chosen_by_need(monkeypatch, use_devices, rows, policy):
    use_devices(1)
    monkeypatch.setattr(memory, "device_memory", lambda device: 16 * 2**30)
    keys = {"model": "smollm2-135m", "per_device_batch_size": rows, "max_target_length": 1024}
    assert tiny.run_spec(keys).options.remat_policy == policy


@pytest.mark.parametrize("model", ["qwen3.5-0.8b", "qwen3.5-4b", "qwen3.5-35b-a3b"])
def test_a_preset_with_linear_attention_shares_no_prefixes(model):
    assert not tiny.run_spec({"model": model, "check_memory": False}).train_shape.shares
