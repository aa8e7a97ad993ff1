"""From settings and devices to a checked `RunSpec`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
from flax import nnx

from sft.config.objects import Objects
from sft.config.schema import Config, ModelKeys
from sft.config.units import GIB
from sft.data.batching.batches import BatchShape
from sft.errors import UserError
from sft.models import lora
from sft.models.decoder import TokenRows
from sft.models.kernels import blas
from sft.models.kernels.attention import SPLASH_MULTIPLE
from sft.models.spec import MoeSpec
from sft.models.trainable import masked_model
from sft.setup import kernel_choice, memory, memory_advice, vocabulary
from sft.setup.load import download_base, known_base
from sft.setup.objective import choose_objective, is_supervised
from sft.setup.remat_choice import with_memory_estimate
from sft.setup.reuse import Reuse
from sft.setup.run_spec import BaseModel, Job, ModelOptions, RunSpec, Teacher
from sft.setup.settings import Settings, with_possible_sharing
from sft.sharding import Layout, checks
from sft.sharding.mesh import create_mesh
from sft.sharding.rules import eval_rules, train_rules
from sft.storage.stored import StoredRun
from sft.training.objectives.base import Objective

# A narrower model spends too little of a step in matmuls for their speed to be worth any rounding.
NARROWEST_TO_ROUND = 512


def resolve(
    settings: Settings,
    devices: Sequence[Any],
    *,
    trains: bool = True,
    objects: Objects | None = None,
    run: StoredRun | None = None,
    device_memory: float | None = None,
    reuse: Reuse | None = None,
) -> RunSpec:
    """Decides every `auto`, and refuses a job that cannot be laid out or will not fit.

    Allocates nothing, and downloads only a Hub model's `config.json`. `run` is one whose checkpoints the job will read.
    `device_memory` is in bytes, for an accelerator that is not attached. Its host is taken to be large enough.
    """
    config, objects = settings.config, objects or Objects()
    available = device_memory or memory.device_memory(jax.local_devices()[0])
    job = Job(devices, available, trains, objects.optimizer, objects.objective, reuse=reuse)
    if not device_memory:
        job = replace(job, host_memory=memory.host_share())
    if run and run.has_checkpoints and run.manifest.model and (trained := run.manifest.model.lora):
        # A checkpoint keeps its adapters, even if the same keys would choose others today.
        is_same_pattern = run.settings["lora.lora_module_path"] == config.lora.lora_module_path
        job = replace(job, projections=tuple(trained.projections) if is_same_pattern else None)
        job = replace(job, token_rows=tuple(trained.token_rows))
    if run and run.manifest.training:
        job = replace(job, trained_length=run.manifest.training.max_target_length)
    return checked(_build(settings, job, known_base(config), config.teacher and known_base(config.teacher)))


def with_weights(spec: RunSpec) -> RunSpec:
    """Downloads the base model, resolves again with what its files say, and verifies the kernel on the device."""
    config, base, teacher = spec.config, spec.base, spec.teacher and spec.teacher.base
    if config.teacher:
        vocabulary.check_same_tokens(config, config.teacher)
        teacher = download_base(config.teacher) if config.teacher.weights == "pretrained" else teacher
    base = download_base(config) if config.weights == "pretrained" else base
    return with_verified_kernel(_build(spec.settings, spec.job, base, teacher))


def with_token_rows(spec: RunSpec, token_rows: tuple[int, ...]) -> RunSpec:
    job, options = replace(spec.job, token_rows=token_rows), replace(spec.options, token_rows=token_rows)
    return replace(spec, job=job, options=options)


def with_longest_rows(spec: RunSpec, train: int, eval: int) -> RunSpec:
    """The same job with the lengths that its data has under `max_target_length=auto`, not checked."""
    sized = replace(spec, job=replace(spec.job, longest_rows=(train, eval)))
    if train == eval == spec.longest_row:
        return sized
    return revise(sized, {"split_batch_to_fit": True} if spec.settings.given.get("split_batch_to_fit") else {})


def with_verified_kernel(spec: RunSpec) -> RunSpec:
    kernel = kernel_choice.verified(spec.options.kernel, spec.base.spec)
    if teacher := spec.teacher:
        options = replace(teacher.options, kernel=kernel_choice.verified(teacher.options.kernel, teacher.base.spec))
        spec = replace(spec, teacher=teacher._replace(options=options))
    return checked(replace(spec, options=replace(spec.options, kernel=kernel)))


def revise(spec: RunSpec, changes: Mapping[str, Any]) -> RunSpec:
    """The same job with other values for some keys, not checked."""
    return _build(spec.settings.decide(changes), spec.job, spec.base, spec.teacher and spec.teacher.base)


def _build(settings: Settings, job: Job, base: BaseModel, teacher_base: BaseModel | None) -> RunSpec:
    train_layout, eval_layout = _layouts(settings.config, job)
    lengths = _longest_rows(settings.config, job, train_layout, eval_layout)
    for model in filter(None, (base, teacher_base)):
        settings = with_possible_sharing(settings, model.family.defaults | model.hf_config, max(lengths))
    config = settings.config
    train_shape, eval_shape = _batch_shapes(config, job, train_layout, eval_layout, lengths)
    options = _model_options(config, base, job, config.use_ring_of_experts)
    if config.trainable_parameters_mask:
        masked, trainable = masked_model(base.spec, base.family, config.trainable_parameters_mask)
        base, options = replace(base, spec=masked), replace(options, trainable=trainable)
    base = replace(base, spec=replace(base.spec, load_balance_weight=_load_balance_weight(config, base)))
    teacher = None
    if teacher_base and config.teacher:
        frozen = _model_options(config.teacher, teacher_base, replace(job, trains=False), config.use_ring_of_experts)
        teacher = Teacher(teacher_base, replace(frozen, remat_policy="none", trainable=nnx.Nothing()))
    objective = choose_objective(config, job.own_objective)
    options = replace(options, cpu_matmul_dtype=_cpu_matmul_dtype(config, base, job, objective))
    spec = RunSpec(settings, job, base, options, teacher, objective, train_layout, eval_layout, train_shape, eval_shape)
    spec = with_memory_estimate(spec)
    return memory_advice.split_to_fit(spec, revise) if config.split_batch_to_fit and job.trains else spec


def _load_balance_weight(config: Config, base: BaseModel) -> float:
    if config.load_balance_loss_weight is None:
        trains_all_weights = not (config.lora.enable_lora or config.trainable_parameters_mask)
        return base.spec.load_balance_weight if trains_all_weights else 0.0
    if config.load_balance_loss_weight and not base.spec.has_experts:
        raise UserError(f"load_balance_loss_weight is for a mixture of experts, which model={config.model} is not.")
    return config.load_balance_loss_weight


def _layouts(config: Config, job: Job) -> tuple[Layout, Layout]:
    """The layouts for training and for eval. A job that does not train keeps its weights on the eval mesh."""
    mesh, suffix = create_mesh(config, job.devices), "_for_eval" if config.has_eval_mesh else ""
    eval_layout = Layout(create_mesh(config, job.devices, suffix), eval_rules(config), suffix)
    return eval_layout if config.has_eval_mesh and not job.trains else Layout(mesh, train_rules(config)), eval_layout


def _longest_rows(config: Config, job: Job, train: Layout, eval: Layout) -> tuple[int, int]:
    """In training and in eval. `auto` starts from a length of which each device gets whole blocks of splash."""
    if config.max_target_length != "auto":
        return config.max_target_length, config.max_target_length
    multiple = SPLASH_MULTIPLE * math.lcm(train.ways("activation_length"), eval.ways("activation_length"))
    least = multiple * math.ceil(config.row_length / multiple)
    return job.longest_rows or (least, least)


def _batch_shapes(
    config: Config, job: Job, train: Layout, eval: Layout, lengths: tuple[int, int]
) -> tuple[BatchShape | None, BatchShape | None]:
    train_shape = eval_shape = None
    if job.trains:
        rows = checks.batch_rows("per_device_batch_size", config.per_device_batch_size, train)
        train_shape = BatchShape(config.gradient_accumulation_steps, rows, lengths[0], config.shares_prefixes)
        if config.samples:
            # The keys count prompts. Their groups are packed into the smallest microbatches, and into at least two,
            # since only then does a step skip the empty ones.
            fewest = train.ways("activation_batch")
            microbatches = max(2, train_shape.microbatches * rows // fewest)
            train_shape = train_shape._replace(microbatches=microbatches, rows=fewest)
    if config.evaluates or not job.trains:
        size = config.eval_per_device_batch_size or config.per_device_batch_size
        rows = checks.batch_rows("eval_per_device_batch_size", size, eval)
        eval_shape = BatchShape(1, rows, lengths[1], config.shares_prefixes)
    return train_shape, eval_shape


def _model_options(keys: ModelKeys, base: BaseModel, job: Job, use_ring_of_experts: bool) -> ModelOptions:
    device = job.devices[0]
    dtype = keys.dtype if keys.dtype != "auto" else "float32" if device.platform == "cpu" else "bfloat16"
    projections, token_rows, trainable = (), (), nnx.Param
    if keys.lora.enable_lora:
        projections = job.projections or tuple(lora.chosen_projections(base.spec, base.family, keys.lora))
        token_rows, trainable = job.token_rows or base.new_tokens, (nnx.LoRAParam, TokenRows)
    return ModelOptions(
        dtype=dtype,
        cpu_matmul_dtype="float32",
        weight_dtype=_weight_dtype(keys, base, dtype, job.trains),
        remat_policy=keys.remat_policy,
        kernel=kernel_choice.choose_kernel(keys.attention, dtype, device),
        use_ring_of_experts=use_ring_of_experts,
        lora=keys.lora,
        projections=projections,
        token_rows=token_rows,
        trainable=trainable,
    )


def _cpu_matmul_dtype(config: Config, base: BaseModel, job: Job, objective: Objective) -> str:
    """Other objectives compare log-probabilities with a reference's, and have not been scored with rounded factors."""
    is_wanted = config.cpu_matmul_dtype == "bfloat16"
    if config.cpu_matmul_dtype == config.dtype == "auto":
        is_wanted = is_supervised(objective) and base.spec.hidden_size >= NARROWEST_TO_ROUND
    trains_on_one_cpu = job.trains and [device.platform for device in job.devices] == ["cpu"]
    is_possible = trains_on_one_cpu and config.dtype != "bfloat16" and blas.has_bfloat16()
    return "bfloat16" if is_wanted and is_possible else "float32"


def _weight_dtype(keys: ModelKeys, base: BaseModel, dtype: str, training: bool) -> str:
    if keys.weight_dtype != "auto":
        return keys.weight_dtype
    if training and not keys.lora.enable_lora:
        return "float32"
    claimed = base.hf_config.get("dtype") or base.hf_config.get("torch_dtype")
    is_stored_in_bfloat16 = base.files.is_bfloat16 if base.files else claimed == "bfloat16"
    is_random_base = keys.weights == "random" and keys.lora.enable_lora
    return "bfloat16" if is_stored_in_bfloat16 or is_random_base or dtype == "bfloat16" else "float32"


def checked(spec: RunSpec) -> RunSpec:
    config, teacher = spec.config, spec.teacher and spec.teacher.base.spec
    if teacher:
        vocabulary.check_same_size(config.teacher_model, teacher.vocab_size, spec.base.spec.vocab_size)
    for layout in spec.layouts.values():
        checks.check_length(spec.longest_row, layout)
        reason = kernel_choice.unsupported_reason(spec.options.kernel, layout, spec.longest_row)
        if reason and config.attention == "flash":
            raise UserError(f"attention=flash: {reason}. attention=autoselected falls back to plain JAX.")
        for layer in {*spec.base.spec.layers, *(teacher.layers if teacher else ())}:
            checks.check_count(layer.mixer.heads, "attention heads", "activation_heads", layout)
            if isinstance(layer.mlp, MoeSpec):
                checks.check_count(layer.mlp.experts, "experts", "exp", layout)
    if config.enable_rampup_batch_size:
        for key in ("per_device_batch_size_start", "per_device_batch_size_increment"):
            checks.batch_rows(key, getattr(config, key), spec.train_layout)
    if config.check_memory and spec.needed_host_memory > spec.job.host_memory:
        raise UserError(
            f"Offloading needs {spec.needed_host_memory / GIB:.1f} GiB of the host's memory for each device, and there "
            f"are {spec.job.host_memory / GIB:.1f}. Leave out remat_policy and optimizer_memory_host_offload, or use "
            "shorter rows. (check_memory=false tries anyway.)"
        )
    if config.check_memory and spec.needed_memory > spec.available_memory:
        advice = memory_advice.advice(spec, lambda changes: revise(spec, changes).needed_memory)
        raise UserError(
            f"model={config.model} needs about {spec.needed_memory / GIB:.1f} GiB on each of {len(spec.devices)} "
            f"{spec.devices[0].platform} device(s), which have {spec.available_memory / GIB:.1f} GiB. "
            f"{advice} (check_memory=false tries anyway.)"
        )
    return spec
