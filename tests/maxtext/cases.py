"""Tiny models that MaxText can run, and a way to run it. `SFT_MAXTEXT_PYTHON` names a Python that has MaxText."""

import json
import os
import subprocess
import zlib
from pathlib import Path

import jax
import numpy as np
import torch
import transformers
from flax import nnx

from sft.exporters.maxtext import MaxTextExporter
from sft.exporters.request import Request
from sft.setup.load import lazy_model
from sft.setup.resolve import resolve, with_weights
from sft.setup.settings import EXPORTING, for_inference
from sft.setup.weights import load_base
from tests import tiny

FIXTURES = Path(__file__).with_name("fixtures.tar.xz")
PYTHON = os.environ.get("SFT_MAXTEXT_PYTHON")
TOKENS = [3, 17, 5, 39, 8, 8, 21, 30, 4, 11, 26, 9, 33, 14, 6, 19]
SHAPE = {"vocab_size": 40, "hidden_size": 24, "intermediate_size": 8, "num_hidden_layers": 2, "head_dim": 6}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "rms_norm_eps": 1e-5, "rope_theta": 100.0}
SHAPE |= {"bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 2}
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3_ROPE |= {"original_max_position_embeddings": 8192}
GEMMA = {"rms_norm_eps": 1e-6, "sliding_window": 5, "query_pre_attn_scalar": 6}
SIGLIP = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2}
SIGLIP |= {"image_size": 32, "patch_size": 2, "vision_use_head": False}
QWEN3_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "norm_topk_prob": True}
# Each model's `model_type`, and how its config differs from `SHAPE`. Llama 3 has room for the tests' tokenizer.
MODELS = {
    "llama2": ("llama", {}),
    "llama3": ("llama", {"vocab_size": tiny.VOCAB_SIZE, "rope_theta": 5e5, "rope_scaling": LLAMA3_ROPE}),
    "mistral": ("mistral", {"sliding_window": None}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    # As in Gemma 2 27B, the queries' scale is not that of the head's size.
    "gemma2": ("gemma2", GEMMA | {"num_hidden_layers": 4, "query_pre_attn_scalar": 10}),
    # Two scanned groups of six layers, and a remainder.
    "gemma3": (
        "gemma3_text",
        GEMMA | {"num_hidden_layers": 13, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "gemma3_vision": ("gemma3_text", GEMMA | {"num_hidden_layers": 1}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 8, "tie_word_embeddings": True}),
    "qwen3_moe": ("qwen3_moe", QWEN3_EXPERTS),
}
UNSCANNED = ("llama3", "mixtral", "gemma2", "qwen3")
CONVERTED = (
    [f"{name}-scanned" for name in MODELS if name != "gemma3_vision"]
    + ["gemma3_vision-unscanned"]
    + [f"{name}-unscanned" for name in UNSCANNED]
)


def make_model(name):
    """Its weights depend only on their names. They have few distinct values, so that the fixtures are small."""
    model_type, changes = MODELS[name]
    config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(SHAPE | changes)))
    if name == "gemma3_vision":
        config = transformers.Gemma3Config(text_config=config, vision_config=SIGLIP)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for key, tensor in model.named_parameters():
            noise = (np.random.RandomState(zlib.crc32(key.encode())).randint(8, size=tensor.shape) - 3.5) / 16
            tensor.copy_(torch.tensor(noise) + (tensor if "norm" in key else 0))
    return model


@torch.no_grad()
def transformers_logits(model):
    return model(input_ids=torch.tensor([TOKENS]), use_cache=False).logits[0].numpy()


def run_maxtext(jobs, folder):
    """Runs all of `jobs` in one process of `peer.py`, on two devices, so that its checkpoints are sharded."""
    (file := folder / "jobs.json").write_text(json.dumps(jobs, default=str))
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "XLA_FLAGS": "--xla_backend_optimization_level=0", "PYTHONPATH": ""}
    subprocess.run([str(PYTHON), Path(__file__).with_name("peer.py"), file], env=env, cwd=folder, check=True)


def spec_of(keys, devices=1):
    settings = for_inference(None, None, keys, EXPORTING)[0]
    return with_weights(resolve(settings, jax.devices()[:devices], trains=False))


def write(keys, folder, scan_layers=True):
    """Returns the exporter. There is no run, and no check by reading back."""
    spec = spec_of(keys)
    exporter = MaxTextExporter(spec, "float32", None, Request("maxtext", scan_layers=scan_layers))
    folder.mkdir()
    exporter.write(lazy_model(spec.base, spec.options), folder)
    return exporter


def our_logits(keys):
    spec = spec_of(keys)
    with spec.train_layout.active():
        forward = nnx.jit(lambda model, tokens: model(tokens, np.arange(len(TOKENS))[None]))
        return np.asarray(forward(load_base(spec), np.array([TOKENS])))[0]
