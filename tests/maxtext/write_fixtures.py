"""Writes fixtures.tar.xz with the real MaxText: its converters' checkpoints, and those of its two trainers.

usage: SFT_MAXTEXT_PYTHON=ENV/bin/python python -m tests.maxtext.write_fixtures SCRATCH_FOLDER
"""

import shutil
import sys
import tarfile
from pathlib import Path

import safetensors.numpy
import transformers

from tests.maxtext import cases

GEMMA = {"sliding_window_size": 5, "vocab_size": 48}  # MaxText pads Gemma's table.
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "base_moe_mlp_dim": 8}
TOWER = {"hidden_size_for_vit": 8, "intermediate_size_for_vit": 12, "num_hidden_layers_for_vit": 2}
TOWER |= {"num_attention_heads_for_vit": 2, "image_size_for_vit": 32, "patch_size_for_vit": 2, "conv_stride_for_vit": 2}
KEYS = {
    "llama2": {"model_name": "llama2-7b"},
    "llama3": {"model_name": "llama3.1-8b"},
    "mistral": {"model_name": "mistral-7b"},
    "mixtral": {"model_name": "mixtral-8x7b"} | EXPERTS,
    "gemma2": {"model_name": "gemma2-2b", "base_num_decoder_layers": 2} | GEMMA,
    "gemma3": {"model_name": "gemma3-4b"} | GEMMA,
    "gemma3_vision": {"model_name": "gemma3-4b", "use_multimodal": True} | GEMMA | TOWER,
    "qwen2": {"model_name": "qwen2.5-7b"},
    "qwen3": {"model_name": "qwen3-0.6b"},
    "qwen3_moe": {"model_name": "qwen3-30b-a3b"} | EXPERTS,
}
SIZES = {"base_emb_dim": "hidden_size", "base_mlp_dim": "intermediate_size", "vocab_size": "vocab_size"}
SIZES |= {"base_num_decoder_layers": "num_hidden_layers", "head_dim": "head_dim", "rope_max_timescale": "rope_theta"}
SIZES |= {"base_num_query_heads": "num_attention_heads", "base_num_kv_heads": "num_key_value_heads"}
SIZES |= {"normalization_layer_epsilon": "rms_norm_eps"}
AS_FOR_PATHWAYS = {"checkpoint_storage_use_ocdbt": False, "checkpoint_storage_use_zarr3": False}
LORA = {"lora.enable_lora": True, "lora.lora_rank": 2, "lora.lora_alpha": 4.0}


def keys_of(name, layout):
    config = cases.SHAPE | cases.MODELS[name][1]
    sizes = {key: config[size] for key, size in SIZES.items()}
    return sizes | KEYS[name] | {"override_model_config": True, "scan_layers": layout == "scanned"}


def save_for_converter(name, folder):
    model = cases.make_model(name)
    model.save_pretrained(folder)
    if name == "gemma3":  # The converter takes only the multimodal model.
        transformers.Gemma3Config(text_config=model.config).save_pretrained(folder)
    if name.startswith("gemma3"):  # It takes the names that the tensors have in memory.
        tensors = {key: x.detach().numpy() for key, x in model.named_parameters()}
        old, new = ("model.", "model.language_model.") if name == "gemma3" else ("_tower.", "_tower.vision_model.")
        renamed = {key.replace(old, new, 1): x for key, x in tensors.items()}
        safetensors.numpy.save_file(renamed, folder / "model.safetensors")


def conversions(scratch):
    for name in cases.MODELS:
        save_for_converter(name, scratch / "models" / name)
    for fixture in cases.CONVERTED:
        name, _, layout = fixture.partition("-")
        keys = keys_of(name, layout) | {"base_output_directory": scratch / "fixtures" / fixture}
        keys |= AS_FOR_PATHWAYS if fixture in ("qwen3-unscanned", "gemma3_vision-unscanned") else {}
        converter = "convert_by_script" if name in ("llama2", "mistral") else "convert"
        job = {"do": converter, "keys": keys, "model": scratch / "models" / name}
        # bfloat16 is the converter's default. It holds these weights exactly, as Qwen's are not scaled.
        yield job | {"dtype": "bfloat16"} if name == "qwen3_moe" else job


def trainings(scratch):
    """Each starts from a conversion. What MaxText computes from the result is kept beside it."""
    for trainer, name, layout, changes, result in [
        ("finetune", "gemma2", "unscanned", {}, "2/model_params"),
        ("finetune", "qwen3", "scanned", LORA, None),
        ("pretrain", "llama2", "scanned", {}, "1/items"),
    ]:
        keys, output = keys_of(name, layout), scratch / "runs" / f"{name}-{trainer}"
        start = {"load_parameters_path": scratch / "fixtures" / f"{name}-{layout}/0/items"}
        yield {"do": trainer, "keys": keys | changes | start | {"base_output_directory": output}}
        if result:
            keys |= {"load_parameters_path": output / "run/checkpoints" / result}
            yield {"do": "logits", "keys": keys, "tokens": cases.TOKENS, "output": output / "logits.npy"}


def pack(scratch):
    """Keeps each run's last step, without the SFT trainer's optimizer."""
    for run in (scratch / "runs").iterdir():
        last = max((run / "run/checkpoints").iterdir())
        kept = scratch / "fixtures" / run.name
        shutil.copytree(last, kept / last.name, ignore=shutil.ignore_patterns("optimizer_state"), dirs_exist_ok=True)
        for logits in run.glob("logits.npy"):
            shutil.copy(logits, kept)
    for marker in scratch.glob("fixtures/**/commit_success.txt"):
        marker.write_text("")  # It names the folder that it was written in.
    with tarfile.open(cases.FIXTURES, "w:xz") as archive:
        archive.add(scratch / "fixtures", ".")


if __name__ == "__main__":
    folder = Path(sys.argv[1]).resolve()
    cases.run_maxtext([*conversions(folder), *trainings(folder)], folder)
    pack(folder)
