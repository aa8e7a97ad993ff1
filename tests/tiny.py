"""Tiny models, a tokenizer and conversations, made with no download."""

import copy
import json
import os
import random
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
import tokenizers
import torch
import transformers
from flax import nnx

from sft.adapters import TunixMaxTextAdapter
from sft.adapters.hooks import Hooks
from sft.data.batching.batches import BatchShape
from sft.data.examples import INDEX, Examples, encode, weight_runs
from sft.metrics.example_losses import read_visits
from sft.setup.resolve import resolve, with_weights
from sft.setup.settings import for_training
from sft.setup.weights import open_model
from sft.training.optimizer import shard_like_parameters
from sft.training.steps import TrainStep

ROOT = Path(__file__).parent.parent
LENGTH = 64
VOCAB_SIZE = 384
WORDS = "the a cat dog bird sees likes eats small green old river stone and then why".split()  # noqa: SIM905
TEMPLATE = (
    "<s>{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
SHAPE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "bos_token_id": 0,
    "eos_token_id": 2,
    "pad_token_id": 2,
}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 32}
QWEN3_5 = {"layer_types": ["linear_attention", "linear_attention", "full_attention"], "num_hidden_layers": 3}
QWEN3_5 |= {"head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8}
QWEN3_5 |= {"linear_value_head_dim": 12, "rope_theta": 50.0}
# Linear attention normalizes outputs that can be near zero. With the usual epsilon, changing the weights by 1e-7 moves
# PyTorch's own gradient norm by 1e-2 within four steps; with this one, by less than 1e-5.
QWEN3_5 |= {"rms_norm_eps": 0.01}
GEMMA4 = {"head_dim": 8, "global_head_dim": 16, "sliding_window": 5, "final_logit_softcapping": 3.0}
GEMMA4 |= {"vocab_size_per_layer_input": VOCAB_SIZE, "layer_types": ["sliding_attention", "full_attention"]}
GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.4, "logits_scaling": 2.0}
GRANITE_4 = GRANITE | {"layer_types": ["attention"] * 2, "shared_intermediate_size": 24, "mamba_n_heads": 8}
# Windows, caps and scalings are small enough to change the loss of a 30-token conversation.
FAMILIES = {
    "llama": {
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 100.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 32,
        },
    },
    "gemma2": {
        "num_hidden_layers": 5,
        "head_dim": 16,
        "query_pre_attn_scalar": 6,
        "sliding_window": 5,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
    },
    "gemma3_text": {
        "num_hidden_layers": 3,
        "head_dim": 16,
        "query_pre_attn_scalar": 6,
        "sliding_window": 5,
        "sliding_window_pattern": 3,
        "rope_theta": 500.0,
        "rope_local_base_freq": 20.0,
        "rope_scaling": {"rope_type": "linear", "factor": 4.0},
    },
    "mistral": {"sliding_window": 5},
    "qwen2": {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1, "tie_word_embeddings": True},
    "qwen3": {"head_dim": 16, "rope_parameters": YARN},
    "qwen3_moe": {
        "mlp_only_layers": [1],
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "norm_topk_prob": True,
    },
    "deepseek_v3": {
        "num_hidden_layers": 3,
        "first_k_dense_replace": 1,
        "num_key_value_heads": 4,
        "q_lora_rank": 24,
        "kv_lora_rank": 16,
        "qk_nope_head_dim": 8,
        "qk_rope_head_dim": 8,
        "v_head_dim": 12,
        "n_routed_experts": 16,
        "num_experts_per_tok": 2,
        "n_group": 4,
        "topk_group": 2,
        "moe_intermediate_size": 16,
        "rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.3},
    },
    "qwen3_5_text": QWEN3_5,
    "qwen3_5_moe_text": QWEN3_5
    | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 24},
    "gemma4_text": GEMMA4
    | {"num_hidden_layers": 6, "layer_types": GEMMA4["layer_types"] * 3, "num_kv_shared_layers": 4}
    | {"hidden_size_per_layer_input": 8, "use_double_wide_mlp": True},
    "gemma4_text with experts": GEMMA4
    | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16},
    "gemma4_unified_text": GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "gpt_oss": {
        "head_dim": 16,
        "intermediate_size": 64,
        "sliding_window": 5,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "rope_parameters": YARN | {"truncate": False},
    },
    "phi3": {
        "rms_norm_eps": 0.001,  # With the usual one, rounding alone moves PyTorch's own results by 4e-5 in four steps.
        "partial_rotary_factor": 0.75,
        "sliding_window": 9,
        "original_max_position_embeddings": 24,
        "max_position_embeddings": 96,
        "rope_scaling": {"type": "longrope", "short_factor": [1.0, 1.2, 1.5], "long_factor": [2.0, 3.0, 4.0]},
    },
    "granite": GRANITE | {"mlp_bias": True, "attention_bias": True},
    "granitemoehybrid": GRANITE_4 | {"position_embedding_type": "rope", "num_local_experts": 0},
    "granitemoehybrid with experts": GRANITE_4 | {"position_embedding_type": "nope", "num_local_experts": 4},
    "smollm3": {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 5},
    "mixtral": {"num_local_experts": 4, "sliding_window": 5},
    "olmo2": {},
    "olmo3": {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 5},
    "ministral3": {
        "head_dim": 16,
        "rope_parameters": YARN | {"original_max_position_embeddings": 8, "llama_4_scaling_beta": 0.5},
    },
}


def make_tokenizer(extra_special=(), template=TEMPLATE, bos="<s>", eos="<|end|>"):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=["<s>", "<|turn|>", "<|end|>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([" " + " ".join(WORDS), "user", "assistant", "system"], trainer)
    backend.add_special_tokens([*extra_special, bos, eos])
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single=f"{bos} $A", special_tokens=[(bos, backend.token_to_id(bos))]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=bos, eos_token=eos, pad_token=eos, chat_template=template
    )


def make_model(family, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family.split()[0], **copy.deepcopy(SHAPE | FAMILIES[family] | changes))
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            # Far from the usual start, where norms are all ones, biases zeros and attention uniform.
            tensor.copy_(torch.randn_like(tensor) * 0.2 + (tensor if re.search("norm|scal", name) else 0))
            if family == "gpt_oss" and name.endswith("gate_up_proj"):
                tensor *= 4  # Reaches the clamp.
            if family.startswith("gemma4") and name.endswith(("q_norm.weight", "per_layer_input_gate.weight")):
                tensor /= 4  # Or the softmax and the GELU saturate, and Adam enlarges gradients that are all rounding.
    return model


def save_model(family, folder, dtype=torch.float32, **changes):
    make_model(family, **changes).to(dtype).save_pretrained(folder, max_shard_size="60KB")
    make_tokenizer().save_pretrained(folder)
    return folder


def conversations(count, seed):
    draw = random.Random(seed)

    def turn(role):
        return {"role": role, "content": " ".join(draw.choices(WORDS, k=draw.randint(1, 8)))}

    return [{"messages": [turn(role) for role in ["user", "assistant"] * draw.randint(1, 2)]} for _ in range(count)]


def as_examples(pairs):
    """From each example's ids, and its mask or weights."""
    index, lengths = np.zeros(len(pairs), INDEX), [len(ids) for ids, _ in pairs]
    index["start"], index["length"] = np.cumsum([0, *lengths[:-1]]), lengths
    runs = [weight_runs(np.array(weights, np.float32)) for _, weights in pairs]
    index["first_run"], index["runs"] = np.cumsum([0, *map(len, runs[:-1])]), list(map(len, runs))
    tokens = np.concatenate([encode(np.array(ids), np.array(weights) > 0) for ids, weights in pairs])
    return Examples(tokens, index, ("made",), np.concatenate(runs))


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def run_spec(keys):
    return resolve(for_training(keys), jax.devices())


def load(keys):
    """Our decoder for these keys, and the run's spec."""
    spec = with_weights(run_spec(keys))
    return open_model(spec), spec


def train_step(decoder, spec, shape, updater):
    model = TunixMaxTextAdapter(decoder)
    optimizer = nnx.Optimizer(model, optax.with_extra_args_support(updater), wrt=decoder.trainable)
    shard_like_parameters(optimizer, model)
    return TrainStep(model, spec.objective, optimizer, None, spec.train_layout, BatchShape(*shape)), optimizer


def column(run, key):
    return [line[key] for line in run.metrics if key in line]


def visits(run):
    return read_visits(run.path / "example_losses.bin")


def learning(run):
    return [{key: value for key, value in line.items() if "sec" not in key} for line in run.metrics]


def signal_at(monkeypatch, step, number):
    original = Hooks.on_train_step_start

    def hook(self, trainer):
        if trainer.train_steps + 1 == step:
            monkeypatch.setattr(Hooks, "on_train_step_start", original)
            os.kill(os.getpid(), number)
        original(self, trainer)

    monkeypatch.setattr(Hooks, "on_train_step_start", hook)


def arguments(keys):
    return [f"{key}={value}" for key, value in keys.items()]


def start(command, keys, **options):
    options["env"] = {key: value for key, value in options.get("env", os.environ).items() if key != "PJRT_NPROC"}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": ROOT} | options
    return subprocess.Popen([sys.executable, "-m", f"sft.{command}", *arguments(keys)], **options)


def in_ci(cases, *quick):
    """`cases` as parameters. All but the `quick` ones go in the exhaustive set."""
    assert all(case in cases for case in quick)
    return [pytest.param(case, marks=() if case in quick else pytest.mark.exhaustive) for case in cases]
