import importlib.metadata
import os

# SFT_TEST_PLATFORM=cuda runs the tests on a GPU, and skips those that need more devices than there are.
PLATFORM = os.environ.get("SFT_TEST_PLATFORM", "cpu")
# Tiny models spend their time compiling, not running. XLA aborts on a flag that it does not know.
QUICK_COMPILING = "--xla_backend_optimization_level=0"
if importlib.metadata.version("jaxlib").startswith("0.10."):
    QUICK_COMPILING += " --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"

# Before JAX loads. Subprocesses inherit these too.
os.environ |= {
    "JAX_PLATFORMS": PLATFORM,
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "JAX_NUM_CPU_DEVICES": "4",
    "PJRT_NPROC": "32",  # As sft.sharding.hosts would set it, if JAX were not already running by then.
    "XLA_FLAGS": QUICK_COMPILING if PLATFORM == "cpu" else "--xla_gpu_autotune_level=0",
    "TPU_SKIP_MDS_QUERY": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
}

import functools
import gc
import logging
import shutil

import hypothesis
import jax
import pytest

import sft
from sft.data.prepare import prepare_data
from sft.setup.settings import for_training
from tests import tiny

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
hypothesis.settings.load_profile("seeded")
# Tracing makes millions of short-lived objects, and the collector would look at them every 700.
gc.set_threshold(100_000)


@pytest.fixture(scope="session", autouse=True)
def home(tmp_path_factory):
    """Keeps caches out of the real home folder, while letting the tests share compiled steps."""
    folder = tmp_path_factory.getbasetemp()
    os.environ["HOME"] = str((folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder) / "home")
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(autouse=True)
def frozen_heap():
    """Each run collects garbage, which is slow if it must walk the imports and earlier tests' JAX caches."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """Gives the folder of a tiny model of a family, as transformers saves it. Keywords change its config."""

    @functools.cache
    def save(family, **changes):
        return tiny.save_model(family, tmp_path_factory.mktemp(family), **changes)

    return save


@pytest.fixture(scope="session")
def seeing_model(tmp_path_factory):
    """Gives the folder of a tiny model that takes images, with its image processor."""
    from tests import vision

    return functools.cache(lambda family: vision.save_model(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="session")
def chats(tmp_path_factory):
    return tiny.write_jsonl(tmp_path_factory.mktemp("data") / "chats.jsonl", tiny.conversations(24, seed=1))


@pytest.fixture(scope="session")
def eval_chats(tmp_path_factory):
    return tiny.write_jsonl(tmp_path_factory.mktemp("data") / "eval.jsonl", tiny.conversations(7, seed=2))


@pytest.fixture
def use_devices(monkeypatch):
    everything = jax.devices()

    def use(count):
        if count > len(everything):
            pytest.skip(f"needs {count} devices")
        monkeypatch.setattr(jax, "devices", lambda: everything[:count])

    return use


@pytest.fixture
def keys(model_folder, chats, eval_chats, tmp_path):
    """The settings of the PyTorch reference in `tests.reference`, apart from the batch."""
    return reference_keys(model_folder("llama"), chats, eval_chats, tmp_path / "runs")


def reference_keys(model, train_file, eval_file, output):
    return {
        "model": model,
        "train_file": train_file,
        "eval_file": eval_file,
        "base_output_directory": output,
        "run_name": "run",
        "max_target_length": tiny.LENGTH,
        "packing": False,
        "enable_data_shuffling": False,
        "steps": 3,
        "learning_rate": 3e-3,
        "lr_schedule_type": "constant",
        "adam_weight_decay": 0.1,
        "enable_checkpointing": False,
        "report_prompts": 0,
    } | ({} if PLATFORM == "cpu" else {"dtype": "float32"})


@pytest.fixture(scope="session")
def trained_once(model_folder, chats, eval_chats, tmp_path_factory):
    """The run that `finetune` makes of `keys`, with every step's checkpoint."""
    keys = reference_keys(model_folder("llama"), chats, eval_chats, tmp_path_factory.mktemp("trained"))
    saves = {"enable_checkpointing": True, "checkpoint_period": 1, "max_num_checkpoints_to_keep": 3}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "devices", functools.partial(list, jax.devices()[:1]))
        return sft.finetune(**keys | saves, per_device_batch_size=4)


@pytest.fixture
def trained(trained_once, keys, use_devices):
    """A copy of that run in this test's own run folder, as if the test had trained it."""
    use_devices(1)
    return sft.open_run(shutil.copytree(trained_once.path, keys["base_output_directory"] / "run"))


@pytest.fixture
def finetune(keys, use_devices):
    def run(devices=1, **changes):
        use_devices(devices)
        return sft.finetune(**({"per_device_batch_size": 4 / devices} | keys | changes))

    return run


@pytest.fixture
def read(model_folder, tmp_path):
    def run(name=None, content=None, objects=None, **keys):
        if content is not None:
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        keys = {"model": model_folder("llama"), "train_file": name and tmp_path / name} | keys
        return prepare_data(for_training(keys).config, objects or {})

    return run


@pytest.fixture
def logs(caplog):
    caplog.set_level(logging.INFO, "sft")
    return caplog
