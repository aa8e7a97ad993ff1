"""Everything about a run that is decided before any weight is read. `resolve.resolve` builds it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from flax import nnx

from sft.config import Config, LoraConfig
from sft.data.batching.batches import BatchShape
from sft.hf.adapter import Adapter
from sft.hf.tensors import TensorFiles
from sft.models.families import text_config
from sft.models.families.common import Family
from sft.models.kernels.attention import Kernel
from sft.models.spec import ModelSpec
from sft.setup.reuse import Reuse
from sft.setup.settings import Settings
from sft.sharding import Layout
from sft.training.objectives.base import Objective


@dataclass(frozen=True)
class BaseModel:
    """The Hugging Face model that a run starts from."""

    published_config: dict[str, Any]
    """The content of `config.json`."""
    family: Family
    spec: ModelSpec
    seed: int
    """For random weights and for new adapters."""
    files: TensorFiles | None = None
    """None until the weights are downloaded, and for random weights."""
    new_tokens: tuple[int, ...] = ()
    """The ids of `add_tokens`, and of those whose rows a restored adapter holds. The tables have grown to have them."""
    adapter: Adapter | None = None
    """That of `lora.lora_restore_path`. Without `lora.enable_lora`, `files` read with it merged in."""

    @property
    def hf_config(self) -> dict[str, Any]:
        """The text model's part of `config.json`."""
        return text_config(self.published_config)

    @property
    def is_wrapped(self) -> bool:
        """Whether the files hold the text model inside a multimodal one."""
        return self.files is not None and self.hf_config is not self.published_config


@dataclass(frozen=True)
class ModelOptions:
    """How the decoder is built, with every `auto` decided."""

    dtype: str
    cpu_matmul_dtype: str
    weight_dtype: str
    remat_policy: str
    kernel: Kernel
    use_ring_of_experts: bool
    lora: LoraConfig
    projections: tuple[str, ...]
    """The projections that get LoRA adapters."""
    token_rows: tuple[int, ...]
    """The tokens whose embedding and output rows train along with the adapters."""
    trainable: nnx.filterlib.Filter


class Teacher(NamedTuple):
    base: BaseModel
    options: ModelOptions


@dataclass(frozen=True)
class Job:
    """What decides a `RunSpec` besides the settings and the models."""

    devices: Sequence[Any]
    available_memory: float
    """In bytes per device."""
    trains: bool
    own_optimizer: Any = None
    """An optimizer given from Python, in place of `opt_type`."""
    own_objective: Any = None
    projections: tuple[str, ...] | None = None
    """The projections that an existing run has adapters on."""
    token_rows: tuple[int, ...] | None = None
    """The tokens whose rows an existing run trains."""
    longest_rows: tuple[int, int] | None = None
    """For `max_target_length=auto`, once the data is read: the longest row in training, and in eval."""
    trained_length: int | None = None
    """The most tokens that an example of an existing run could have."""
    host_memory: float = math.inf
    """Bytes that each device may offload."""
    reuse: Reuse | None = None
    """A training job's, which the trials of a sweep share."""


@dataclass(frozen=True)
class RunSpec:
    settings: Settings
    job: Job
    base: BaseModel
    options: ModelOptions
    teacher: Teacher | None
    objective: Objective
    train_layout: Layout
    """Parameters keep this layout in eval too, unless eval has a mesh of its own."""
    eval_layout: Layout
    train_shape: BatchShape | None
    """That of the longest batch. None if the job does not train."""
    eval_shape: BatchShape | None
    """None if the job trains with no eval."""
    needed_memory: float = 0
    """The estimated peak, in bytes per device."""
    needed_host_memory: float = 0
    """The estimated bytes that each device offloads."""
    offloads_optimizer: bool = False
    """`optimizer_memory_host_offload`, decided."""

    @property
    def devices(self) -> Sequence[Any]:
        return self.job.devices

    @property
    def reuse(self) -> Reuse:
        """A job that has none keeps nothing."""
        return self.job.reuse or Reuse()

    @property
    def available_memory(self) -> float:
        return self.job.available_memory

    @property
    def config(self) -> Config:
        return self.settings.config

    @property
    def must_offload(self) -> bool:
        """Whether something is kept on the host for want of memory, and not because the user asked."""
        inputs = self.options.remat_policy == "offload" and self.config.remat_policy == "auto"
        return inputs or (self.offloads_optimizer and self.config.optimizer_memory_host_offload is None)

    @property
    def longest_row(self) -> int:
        return max(shape.length for shape in (self.train_shape, self.eval_shape) if shape)

    @property
    def layouts(self) -> dict[str, Layout]:
        """The train layout if the job trains, and the eval layout if it evaluates or generates."""
        used = [("training", self.train_layout, self.train_shape), ("eval", self.eval_layout, self.eval_shape)]
        return {name: layout for name, layout, shape in used if shape}
