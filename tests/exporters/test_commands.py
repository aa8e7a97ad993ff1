"""The commands and the Python that an export prints."""

import shlex

import pytest
import torch
import transformers
from etils import epath

from sft.exporters import probe
from sft.exporters.request import Request
from sft.jobs import export as job
from sft.setup.resolve import resolve, with_weights
from sft.setup.settings import EXPORTING, for_inference
from tests import tiny
from tests.exporters import servers
from tests.exporters.test_serving import AS_PUBLISHED, export_untrained, sentencepiece_like


def exporter_of(format, model, dtype="float32", **keys):
    spec = resolve(for_inference(None, None, {"model": model} | keys, EXPORTING)[0], tiny.jax.devices(), trains=False)
    return job.EXPORTERS[format](with_weights(spec), dtype, job._served(spec, spec.config), Request(format))


@pytest.mark.parametrize(
    ("family", "dtype", "vllm_dtype", "has_ollama"),
    [
        ("llama", "float32", "float32", True),
        ("qwen3", "float16", "float16", False),
        ("granitemoehybrid", "float32", "float32", False),
        ("qwen3_5_text", "float32", "bfloat16", False),
        ("gemma2", "float16", "bfloat16", True),
    ],
)
def test_a_folder_is_offered_only_to_servers_that_take_it(model_folder, family, dtype, vllm_dtype, has_ollama):
    vllm, ollama = exporter_of("transformers", model_folder(family), dtype).commands("tuned", "tuned")
    assert vllm == f"vllm serve tuned --dtype {vllm_dtype}"
    assert ollama.startswith("ollama create") if has_ollama else ollama.startswith("#") and "format=gguf" in ollama


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"lora.lora_rank": 24}, "--max-lora-rank 32 "),
        ({"lora.lora_rank": 300}, "--max-lora-rank 320 "),
        ({"lora.lora_rank": 600}, "sft serve model=tuned"),
        ({"lora.use_dora": True}, "sft serve model=tuned"),
        ({"add_tokens": ["<new>"]}, "sft serve model=tuned"),
    ],
)
def test_an_adapter_is_offered_to_vllm_only_if_it_loads_there(model_folder, keys, expected):
    first, *_ = exporter_of("peft", model_folder("llama"), **keys | {"lora.enable_lora": True}).commands("tuned", "a")
    assert expected in first


def test_an_export_in_a_bucket_is_copied_before_it_is_served(model_folder):
    lines = job._how_to_serve(exporter_of("gguf", model_folder("llama"), "f32"), epath.Path("gs://bucket/a b"), "a-b")
    assert shlex.split(lines[1])[-2:] == ["gs://bucket/a b", "./a-b"] and "-m ./a-b/model.gguf" in lines[2]


def test_an_adapter_stops_at_the_end_of_a_turn_in_peft(model_folder, tmp_path, monkeypatch):
    """The base model stops on <|end|> alone, and the run's template ends a turn with <|turn|>."""
    template = "{{ eos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}<|turn|>{% endfor %}"
    (tmp_path / "chat.jinja").write_text(template + "{% if add_generation_prompt %}assistant: {% endif %}")
    monkeypatch.setattr(probe, "fits", lambda *arguments: False)
    keys = {"lora.enable_lora": True, "chat_template_path": tmp_path / "chat.jinja"}
    folder = export_untrained(model_folder("llama"), tmp_path / "adapter", "peft", **keys)
    monkeypatch.chdir(folder)
    exec((folder / "README.md").read_text().split("```python")[1].split("```")[0], names := {})
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert tokenizer.eos_token == "<|turn|>"
    assert tokenizer.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False) == "<|end|>user: a<|turn|>"
    ends_at_once = {"sequence_bias": [[[tokenizer.eos_token_id], 100.0]], "max_new_tokens": 5}
    assert names["model"].generate(torch.tensor([[5]]), **ends_at_once).tolist() == [[5, tokenizer.eos_token_id]]


@pytest.mark.exhaustive
def test_ollama_runs_every_export_that_is_offered_to_it(tmp_path, monkeypatch):
    monkeypatch.setattr(probe, "fits", lambda *arguments: False)
    with servers.ollama(tmp_path) as create:
        for number, family in enumerate(tiny.FAMILIES):
            model = tiny.save_model(family, tmp_path / f"model{number}", **AS_PUBLISHED.get(family, {}))
            if family.startswith("gemma"):
                sentencepiece_like().save_pretrained(model)
            for format in ("gguf", "transformers"):
                folder = export_untrained(model, tmp_path / f"{format}{number}", format)
                if "ollama create" in (folder / "README.md").read_text():
                    turns = [{"role": "user", "content": "the cat"}]
                    assert create(folder)(turns, options={"num_predict": 1}, keep_alive=0)["done"], family
