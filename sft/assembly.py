"""From settings to a decoder that is laid out on the devices and fits in their memory."""

import functools
import gc
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from flax import nnx

from sft import lora, memory
from sft.config import Config
from sft.config.presets import presets
from sft.errors import UserError
from sft.hf.hub import Repository, known_config
from sft.hf.tensors import TensorFiles
from sft.models import quantized
from sft.models.decoder import RESIDUAL_AXES, Decoder
from sft.models.families import read_architecture
from sft.models.families.common import Family
from sft.models.spec import ModelSpec, MoeSpec
from sft.sharding import Layout, checks, logical_axes
from sft.sharding.hosts import join_hosts
from sft.sharding.mesh import create_mesh
from sft.sharding.rules import eval_rules, train_rules
from sft.weights import fill_weights

log = logging.getLogger(__name__)

# The estimate is rough, so the faster remat policy is taken only when it leaves room.
ROOMY = 0.75


@dataclass(frozen=True)
class Assembly:
    """Everything about a run that is known before any weight is read."""

    config: Config
    hf_config: dict[str, Any]
    files: TensorFiles | None
    training: bool
    devices: Sequence[Any]

    @classmethod
    def offline(cls, config: Config, *, training: bool) -> "Assembly":
        """Checked as far as the model's `config.json` allows. For a preset, this downloads nothing."""
        hf_config = known_config(config.model)
        join_hosts(config)
        return cls(config, hf_config, None, training, jax.devices()).checked()

    def with_files(self) -> "Assembly":
        """Downloads the weights, and checks again with what the files say."""
        if self.config.weights == "random":
            return self
        if self.config.model in presets() and presets()[self.config.model].repo is None:
            raise UserError(f"model={self.config.model} is a shape with no trained weights. Add weights=random.")
        repository = Repository.find("model", self.config.model)
        hf_config, files = repository.hf_config(), TensorFiles(repository.weight_files(), repository.setting)
        return Assembly(self.config, hf_config, files, self.training, self.devices).checked()

    @functools.cached_property
    def architecture(self) -> tuple[Family, ModelSpec]:
        return read_architecture(self.hf_config, f"model={self.config.model}")

    @property
    def spec(self) -> ModelSpec:
        return self.architecture[1]

    @functools.cached_property
    def train_layout(self) -> Layout:
        return Layout(create_mesh(self.config, self.devices), train_rules(self.config))

    @functools.cached_property
    def eval_layout(self) -> Layout:
        return Layout(self.train_layout.mesh, eval_rules(self.config))

    @property
    def train_rows(self) -> int:
        return checks.batch_rows("per_device_batch_size", self.config.per_device_batch_size, self.train_layout)

    @property
    def eval_rows(self) -> int:
        size = self.config.eval_per_device_batch_size or self.config.per_device_batch_size
        return checks.batch_rows("eval_per_device_batch_size", size, self.eval_layout)

    @property
    def dtype(self) -> str:
        automatic = "float32" if self.devices[0].platform == "cpu" else "bfloat16"
        return automatic if self.config.dtype == "auto" else self.config.dtype

    @property
    def weight_dtype(self) -> str:
        if self.config.weight_dtype != "auto":
            return self.config.weight_dtype
        if self.training and not self.config.lora.enable_lora:
            return "float32"
        claimed = self.hf_config.get("dtype") or self.hf_config.get("torch_dtype")
        is_narrow = self.files.is_bfloat16 if self.files else claimed == "bfloat16"
        is_random_base = self.config.weights == "random" and self.config.lora.enable_lora
        return "bfloat16" if is_narrow or is_random_base or self.dtype == "bfloat16" else "float32"

    @functools.cached_property
    def remat_policy(self) -> str:
        if self.config.remat_policy != "auto":
            return self.config.remat_policy
        return "minimal" if self._needs("minimal") <= ROOMY * memory.device_memory(self._local_device) else "full"

    @property
    def memory_share(self) -> float:
        """The part of a device's memory that the run is expected to need."""
        return self._needs(self.remat_policy) / memory.device_memory(self._local_device)

    def shapes(self, remat_policy: str | None = None) -> Decoder:
        """A decoder with shapes in place of weights."""
        spec = self.spec
        options: dict[str, Any] = {"use_ring_of_experts": self.config.use_ring_of_experts}
        if self.config.lora.enable_lora:
            projections = lora.chosen_projections(spec, self.config.lora)
            options["adapt"] = lambda layer: lora.adapt(layer, spec.hidden_size, projections, self.config.lora)
        model = Decoder(spec, dtype=self.dtype, remat_policy=remat_policy or self.remat_policy, **options)
        for _, _, variable in model.base_parameters():
            # Vectors are too small to be worth rounding. Adapters are master weights even beside a bfloat16 base.
            if sum(axis != "layers" for axis in logical_axes(variable)) > 1 and not quantized.is_quantized(variable):
                variable.set_raw_value(jax.ShapeDtypeStruct(variable.shape, self.weight_dtype))
        return model

    def load(self) -> Decoder:
        self.describe()
        gc.collect()  # An earlier model in this process may be held only by cycles.
        model = self.shapes()
        fill_weights(model, self.architecture[0], self.files, self.train_layout, self.config.init_weights_seed)
        return model

    def checked(self) -> "Assembly":
        config = self.config
        layouts = [self.train_layout] * self.training + [self.eval_layout] * (config.evaluates or not self.training)
        for layout in layouts:
            checks.check_length(config, layout)
            for layer in set(self.spec.layers):
                checks.check_count(layer.attention.heads, "attention heads", "activation_heads", layout)
                if isinstance(layer.mlp, MoeSpec):
                    checks.check_count(layer.mlp.experts, "experts", "exp", layout)
        if config.enable_rampup_batch_size:
            for key in ("per_device_batch_size_start", "per_device_batch_size_increment"):
                checks.batch_rows(key, getattr(config, key), self.train_layout)
        needed, available = self._needs(self.remat_policy), memory.device_memory(self._local_device)
        if config.check_memory and needed > available:
            raise UserError(
                f"model={config.model} needs about {needed / memory.GIB:.1f} GiB on each of {len(self.devices)} "
                f"{self.devices[0].platform} device(s), which have {available / memory.GIB:.1f} GiB. "
                f"{self._way_to_fit(available)} (check_memory=false tries anyway.)"
            )
        return self

    @property
    def _local_device(self) -> Any:
        return jax.local_devices()[0]

    def _needs(self, remat_policy: str) -> float:
        model, config, needs = self.shapes(remat_policy), self.config, []
        if self.training:
            microbatches = config.gradient_accumulation_steps
            needs.append(
                memory.estimate(model, self.train_layout, self.train_rows, config.max_target_length, microbatches)
            )
        if config.evaluates or not self.training:
            needs.append(memory.estimate(model, self.eval_layout, self.eval_rows, config.max_target_length, 0))
        return max(needs)

    def _way_to_fit(self, available: float) -> str:
        def needs(changes: dict[str, Any]) -> float:
            keys = {key: value for key, value in changes.items() if not key.startswith("lora.")}
            in_lora = {key.removeprefix("lora."): value for key, value in changes.items() if key not in keys}
            keys["lora"] = self.config.lora.model_copy(update=in_lora)
            other = Assembly(
                self.config.model_copy(update=keys), self.hf_config, self.files, self.training, self.devices
            )
            return other._needs(other.remat_policy)

        steps: list[dict[str, Any]] = []
        for saving in self._savings():
            steps.append(saving)
            if needs(_merged(steps)) <= available:
                for step in steps[:-1]:
                    rest = [other for other in steps if other is not step]
                    steps = rest if needs(_merged(rest)) <= available else steps
                keys = " ".join(f"{key}={str(value).lower()}" for key, value in _merged(steps).items())
                return f"It fits with {keys}"
        least = needs(_merged(steps)) / memory.GIB
        return (
            f"Even with lora.enable_lora=true, nf4 weights and the smallest batch it needs {least:.1f} GiB. "
            "Use a smaller model, such as model=smollm2-135m, or more devices."
        )

    def _savings(self) -> Iterator[dict[str, Any]]:
        """Changes that save memory, beginning with those that change the result least."""
        config = self.config
        yield {"remat_policy": "full"}
        yield {"eval_per_device_batch_size": self.eval_layout.ways("activation_batch") / len(self.devices)}
        if self.training:
            fewest = self.train_layout.ways("activation_batch")
            accumulation = config.gradient_accumulation_steps * self.train_rows // fewest
            yield {"per_device_batch_size": fewest / len(self.devices), "gradient_accumulation_steps": accumulation}
            yield {"lora.enable_lora": True}
        yield {"weight_dtype": "bfloat16"}
        if self.training:
            yield {"lora.enable_lora": True, "lora.lora_weight_qtype": "nf4"}
        length = config.max_target_length
        while (length := length // 2) >= 256 and length % self.train_layout.ways("activation_length") == 0:
            yield {"max_target_length": length}

    def describe(self) -> None:
        model = self.shapes()
        arrays = {
            f"{path} (layer {layers[0]}+)" if layers else path: (tuple(logical_axes(variable)), variable.shape)
            for path, layers, variable in model.parameters()
        }
        base = sum(math.prod(quantized.kernel_shape(v)) for _, _, v in model.base_parameters())
        adapters = sum(math.prod(v.shape) for _, _, v in model.parameters() if isinstance(v, nnx.LoRAParam))
        mesh = ", ".join(f"{axis}={size}" for axis, size in self.train_layout.mesh.shape.items() if size > 1)
        log.info(
            "%s: %s %s %s parameters%s; computing in %s on %d x %s%s; remat_policy=%s",
            *(
                self.config.model,
                f"{base:,}",
                self.config.weights,
                self.config.lora.lora_weight_qtype or self.weight_dtype,
            ),
            f" and {adapters:,} in LoRA adapters" if adapters else "",
            *(self.dtype, len(self.devices), self.devices[0].device_kind, f" ({mesh})" if mesh else ""),
            self.remat_policy,
        )
        if self.training and not adapters and self.weight_dtype == "bfloat16":
            log.warning("weight_dtype=bfloat16 rounds away updates smaller than about 0.4% of a weight.")
        if adapters and any(isinstance(layer.mlp, MoeSpec) for layer in self.spec.layers):
            log.info("The routed experts and their router get no adapters, and stay frozen.")
        for name, (axes, shape) in arrays.items():
            checks.warn_if_replicated(name, axes, shape, self.train_layout)
        if self.config.debug_sharding:
            shape = (self.train_rows, self.config.max_target_length, self.spec.hidden_size)
            heads = (*RESIDUAL_AXES[:2], "activation_heads"), (*shape[:2], self.spec.layers[0].attention.heads)
            activations = {"hidden states": (RESIDUAL_AXES, shape), "attention heads": heads}
            lines = checks.describe_layouts(arrays, self.train_layout, self.train_layout)
            lines += checks.describe_layouts(activations, self.train_layout, self.eval_layout)
            log.info("%s", "\n".join([f"{'array':<44}{'shape in training':<24}{'train':<28}eval", *lines]))


def _merged(changes: list[dict[str, Any]]) -> dict[str, Any]:
    return {key: value for change in changes for key, value in change.items()}
