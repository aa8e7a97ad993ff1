"""Runs jobs in the real MaxText. It has other pins than ours, so this script runs in an environment of its own.

usage: python peer.py JOBS.json

Each job has `do` (a function's name here), `keys` for MaxText, and that function's other arguments.
"""

import gc
import json
import os
import sys
import types
from pathlib import Path
from unittest import mock

# MaxText's cloud services are on by default.
os.environ |= {"JAX_PLATFORMS": "cpu", "TPU_SKIP_MDS_QUERY": "1", "DECOUPLE_GCLOUD": "TRUE"}
os.environ |= {"HF_HUB_OFFLINE": "1", "WANDB_MODE": "disabled"}
OFF = """enable_goodput_recording monitor_goodput monitor_step_time_deviation enable_gcp_goodput_metrics
enable_gcp_step_deviation_metrics enable_tensorboard log_config"""
COMMON = dict.fromkeys(OFF.split(), False) | {"hardware": "cpu", "skip_jax_distributed_system": True}
COMMON |= {"dtype": "float32", "weight_dtype": "float32", "matmul_precision": "highest", "attention": "dot_product"}
COMMON |= {"megablox": False, "sparse_matmul": False, "enable_dropout": False, "remat_policy": "none"}
COMMON |= {"per_device_batch_size": 1, "max_target_length": 16, "max_prefill_predict_length": 4, "run_name": "run"}
COMMON |= {"jax_cache_dir": "''", "sharding_tolerance": 1.0}
TRAINING = {"dataset_type": "synthetic", "packing": False, "steps": 2, "learning_rate": 0.01}
TRAINING |= {"warmup_steps_fraction": 0.0, "async_checkpointing": False}

import jax  # noqa: E402
import maxtext  # noqa: E402
import numpy as np  # noqa: E402
import safetensors.numpy  # noqa: E402
import transformers  # noqa: E402
from absl import flags  # noqa: E402
from flax import nnx  # noqa: E402
from flax.core.spmd import logical_axis_rules  # noqa: E402
from maxtext.checkpoint_conversion import to_maxtext  # noqa: E402
from maxtext.configs import pyconfig  # noqa: E402
from maxtext.configs.types import MaxTextConfig  # noqa: E402
from maxtext.layers import nnx_decoders  # noqa: E402
from maxtext.utils import model_creation_utils  # noqa: E402

gc.freeze()  # The converters collect garbage after every tensor.


def arguments(keys, file="base.yml"):
    config = Path(maxtext.__file__).parent / "configs" / file
    return ["peer", str(config), *(f"{key}={value}" for key, value in (COMMON | keys).items())]


def convert(keys, model, dtype="float32"):
    to_maxtext.HF_MODEL_CONFIGS[keys["model_name"]] = transformers.AutoConfig.from_pretrained(model)
    # A multimodal model must be loaded whole, for which the converter would use PyTorch.
    tensors = safetensors.numpy.load_file(f"{model}/model.safetensors")
    to_maxtext.load_hf_dict_from_safetensors = lambda *_, **__: tensors
    options = {"lazy_load_tensors": not keys.get("use_multimodal"), "simulated_cpu_devices_count": jax.device_count()}
    to_maxtext.main(arguments(keys), hf_model_path=model, save_dtype=dtype, **options)


class Tensor:
    """The little of PyTorch that the older converter uses, which is to read a tensor."""

    def __init__(self, values):
        self.numpy = lambda: values
        self.to = self.type = lambda dtype: self


def convert_by_script(keys, model):
    """`to_maxtext` has no Llama 2 and no Mistral. This script is MaxText's converter for those."""
    with mock.patch.dict(sys.modules, torch=types.SimpleNamespace(float32=None, Tensor=Tensor)):
        from maxtext.checkpoint_conversion.standalone_scripts import llama_or_mistral_ckpt as script
    tensors = safetensors.numpy.load_file(f"{model}/model.safetensors")
    script.safe_open = lambda *_, **__: mock.MagicMock(
        __enter__=lambda _: types.SimpleNamespace(keys=tensors.keys, get_tensor=lambda key: Tensor(tensors[key]))
    )
    script.CAST_DTYPE = np.float32
    sizes = {"num_layers": "base_num_decoder_layers", "num_heads": "base_num_query_heads", "vocab": "vocab_size"}
    sizes |= {"num_kv_heads": "base_num_kv_heads", "dims_per_head": "head_dim"}
    script.MODEL_PARAMS_DICT[keys["model_name"]] = {size: keys[key] for size, key in sizes.items()}
    weights = script.convert_to_jax_weights(model, keys["model_name"], huggingface_ckpt=True)
    script.save_weights_to_checkpoint(keys["base_output_directory"], weights, jax.device_count(), True, True)


def pretrain(keys):
    from maxtext.trainers.pre_train import train

    train.main(arguments(TRAINING | keys))


def finetune(keys):
    from maxtext.trainers.post_train.sft import train_sft

    MaxTextConfig.__hash__ = object.__hash__  # Synthetic data makes the config a static argument of a jit.
    train_sft.main(arguments(TRAINING | keys, "post_train/sft.yml"))


def logits(keys, tokens, output, rounds_tied_head=False):
    """MaxText rounds a tied output table to bfloat16 even in float32, which would hide a smaller error."""
    config = pyconfig.initialize(arguments(keys))
    model, mesh = model_creation_utils.from_pretrained(config)
    tokens = np.tile(tokens, (jax.device_count(), 1))
    positions = np.broadcast_to(np.arange(tokens.shape[1]), tokens.shape)
    head = nnx_decoders.attend_on_embedding if rounds_tied_head else lambda hidden, table, *_: hidden @ table.T
    forward = nnx.jit(lambda model, *inputs: model(*inputs, enable_dropout=False))
    with (
        jax.set_mesh(mesh),
        logical_axis_rules(config.logical_axis_rules),
        mock.patch.object(nnx_decoders, "attend_on_embedding", head),
    ):
        np.save(output, np.asarray(forward(model, tokens, positions, np.ones_like(tokens)))[0])


if __name__ == "__main__":
    flags.FLAGS.mark_as_parsed()
    for job in json.loads(Path(sys.argv[1]).read_text()):
        globals()[job.pop("do")](**job)
