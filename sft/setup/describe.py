"""Telling the user what is about to run, and how it is laid out."""

import logging
import math

from flax import nnx

from sft.config.schema import ModelKeys
from sft.config.units import GIB
from sft.models.decoder import RESIDUAL_AXES, Decoder
from sft.models.quantized import kernel_shape
from sft.setup import kernel_choice
from sft.setup.maxtext import MaxTextTensors
from sft.setup.run_spec import RunSpec
from sft.sharding import Layout, logical_axes

log = logging.getLogger(__name__)

Arrays = dict[str, tuple[tuple[str | None, ...], tuple[int, ...]]]
LARGE = 2**20


def describe(spec: RunSpec, model: Decoder) -> None:
    """Logs the model's size, precision, layout and attention kernel, and warns of choices that cost."""
    config, options = spec.config, spec.options
    _describe_model(model, config, spec.train_layout)
    if options.cpu_matmul_dtype == "bfloat16":
        log.info("Train steps round their matmuls' factors to bfloat16. cpu_matmul_dtype=float32 is exact, and slower.")
    elif config.cpu_matmul_dtype == "bfloat16" and spec.job.trains:
        log.warning("cpu_matmul_dtype=bfloat16 is ignored: it needs float32 on one CPU with bfloat16 instructions.")
    if isinstance(spec.base.files, MaxTextTensors):
        spec.base.files.describe()
    warn_of_replicated_parameters(model, spec.train_layout)
    if spec.needed_host_memory:
        inputs = ["the layers' inputs"] if options.remat_policy == "offload" else []
        what = " and ".join([*inputs, "the optimizer's state"] if spec.offloads_optimizer else inputs)
        log.info("Each device keeps %s on the host: %.1f GiB.", what, spec.needed_host_memory / GIB)
    if config.debug_sharding and (shape := spec.train_shape or spec.eval_shape):
        _describe_layouts(model, shape.rows, shape.length, spec.train_layout, spec.eval_layout)
    if spec.train_shape and not options.projections and options.weight_dtype == "bfloat16":
        log.warning("weight_dtype=bfloat16 rounds away updates smaller than about 0.4% of a weight.")
    for phase, layout in spec.layouts.items():
        kernel_choice.announce(options.kernel, layout, spec.longest_row, phase)


def _describe_model(model: Decoder, config: ModelKeys, layout: Layout) -> None:
    base = sum(math.prod(kernel_shape(v)) for _, _, v in model.base_parameters())
    adapters = sum(math.prod(v.shape) for _, _, v in model.parameters(nnx.LoRAParam))
    text = f"{base:,} {config.weights} {config.lora.lora_weight_qtype or model.embedding.dtype} parameters"
    text += f" and {adapters:,} in LoRA adapters" if adapters else ""
    text += f"; computing in {model.dtype} on {layout.mesh.size} x {layout.mesh.devices.flat[0].device_kind}"
    text += "".join(f", {axis}={size}" for axis, size in layout.mesh.shape.items() if size > 1)
    log.info("%s: %s; remat_policy=%s", config.model, text, model.remat_policy)
    has_experts = model.spec.has_experts
    if adapters and has_experts and all(".kernel_" in path for path, _, _ in model.parameters(nnx.LoRAParam)):
        log.info(
            "The routed experts get no adapters, and stay frozen. lora.lora_module_path='_proj|experts' adds them."
        )


def warn_of_replicated_parameters(model: Decoder, layout: Layout) -> None:
    """Warns of large parameters that are sharded less than their rules or the `fsdp` axis would lead one to expect."""
    mesh = layout.mesh
    for name, (axes, shape) in _parameters(model).items():
        copies = math.prod(layout.sharding(axes, shape).shard_shape(shape)) * mesh.size // math.prod(shape)
        intended = {axis for logical, mesh_axes in layout.rules if logical in axes for axis in mesh_axes}
        # An adapter's rank is too small to split, so copies of adapters are expected.
        if "_lora_" in name:
            continue
        if math.prod(shape) >= LARGE and copies > mesh.size // math.prod(mesh.shape[a] for a in intended | {"fsdp"}):
            reason = f"its axes {axes} have no rule, or a size that the mesh does not divide"
            log.warning("%s %s is replicated %d times: %s.", name, shape, copies, reason)


def _describe_layouts(model: Decoder, rows: int, length: int, train: Layout, eval: Layout) -> None:
    def lines(arrays: Arrays, *layouts: Layout) -> list[str]:
        return [
            f"{name:<44}{shape!s:<24}" + "".join(_split(layout, axes, shape) for layout in layouts).rstrip()
            for name, (axes, shape) in arrays.items()
        ]

    heads = model.spec.layers[0].mixer.heads
    activations: Arrays = {
        "hidden states": (RESIDUAL_AXES, (rows, length, model.spec.hidden_size)),
        "attention heads": ((*RESIDUAL_AXES[:2], "activation_heads"), (rows, length, heads)),
    }
    stored = train if eval.mesh == train.mesh else eval  # On one mesh, parameters keep their training layout.
    header = f"{'array':<44}{'shape in training':<24}{'train':<28}eval"
    log.info("%s", "\n".join([header, *lines(_parameters(model), train, stored), *lines(activations, train, eval)]))


def _parameters(model: Decoder) -> Arrays:
    return {
        f"{path} (layer {layers[0]}+)" if layers else path: (tuple(logical_axes(variable)), variable.shape)
        for path, layers, variable in model.parameters()
    }


def _split(layout: Layout, axes: tuple[str | None, ...], shape: tuple[int, ...]) -> str:
    parts = [part if isinstance(part, str) else "+".join(part or "-") for part in layout.sharding(axes, shape).spec]
    return f"{', '.join(parts):<28}"
