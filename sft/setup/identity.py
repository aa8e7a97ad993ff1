"""What a run records of its inputs, so that a later job can tell whether they are the same."""

import hashlib
from pathlib import Path
from typing import Any

from sft.config.code import code_digest
from sft.config.load import stored_values
from sft.config.objects import Objects
from sft.config.paths import absolute, map_paths
from sft.config.schema import SHIPPED_TEMPLATE, Config
from sft.config.urls import bucket_url
from sft.data import cache
from sft.data.batching.batches import UpdateSizes
from sft.data.prepare import Data
from sft.metrics.rewards import REWARD, Rewards
from sft.metrics.scores import own_functions
from sft.models.families import read_architecture
from sft.setup import held_out, lengths
from sft.setup.load import build_model
from sft.setup.reuse import frozen_weights_key
from sft.setup.run_spec import BaseModel, ModelOptions, RunSpec
from sft.storage.manifest import DataRecord, LoraRecord, Manifest, ModelRecord, TrainingRecord, differences
from sft.storage.run_folder import file_digest
from sft.training import optimizer

DECIDED_BY_DEVICES = ("dtype", "cpu_matmul_dtype", "weight_dtype", "remat_policy")


def stored_settings(spec: RunSpec) -> dict[str, Any]:
    """The flat keys for `config.yml`: every `auto` decided, and paths that hold from any working directory."""
    values = stored_values(spec.config) | {key: getattr(spec.options, key) for key in DECIDED_BY_DEVICES}
    output = spec.config.base_output_directory
    output = bucket_url("base_output_directory", output) or str(Path(output).expanduser().resolve())
    return values | map_paths(values, absolute) | {"base_output_directory": output}


def inputs(spec: RunSpec, data: Data) -> dict[str, Any]:
    """The fields of the manifest that must stay the same for a step to have the same weights and batch."""
    key = frozen_weights_key(spec.config), spec.options
    return {
        "model": spec.reuse.get("model record", key, lambda: model_record(spec.base, spec.options)),
        "teacher": spec.teacher and model_record(*spec.teacher),
        "training": _training_record(spec, data),
        "lengths": lengths.as_recorded(spec, data),
        "held_out": held_out.as_recorded(data),
        **data_inputs(spec.config, data),
    }


def data_inputs(config: Config, data: Data) -> dict[str, Any]:
    """Those of `inputs` that tell one version of the data from another."""
    return {
        "data": _data_record(config, data),
        "eval_data": data.eval and f"{data.eval.examples.fingerprint}, eval_steps={config.eval_steps}",
    }


def metric_digests(config: Config, objects: Objects) -> dict[str, Any]:
    """The fields of the manifest that tell whether the scores so far are those of the user's functions as they are."""
    functions = {
        "metrics": own_functions(config.all_eval_metrics, objects.eval_metrics),
        "report_metrics": objects.report_metrics,
    }
    digests = {field: {name: code_digest(x) for name, x in named.items()} for field, named in functions.items()}
    if config.reward:
        digests["metrics"][REWARD] = Rewards(config.reward, objects.rewards).digest()
    return digests


def model_record(base: BaseModel, options: ModelOptions) -> ModelRecord:
    lora = options.lora
    adapters = LoraRecord(
        rank=lora.lora_rank,
        alpha=lora.alpha,
        projections=list(options.projections),
        use_rslora=lora.use_rslora,
        use_dora=lora.use_dora,
        token_rows=list(options.token_rows),
    )
    return ModelRecord(
        weights_sample=base.files.fingerprint() if base.files else f"random, seed {base.seed}",
        weights=base.files and base.files.digest(),
        config=base.hf_config,
        weight_dtype=options.weight_dtype,
        enable_lora=lora.enable_lora,
        lora_weight_qtype=lora.lora_weight_qtype,
        lora=adapters if lora.enable_lora else None,
        freezes_tower=base.spec.tower is None,
    )


def input_differences(stored: Manifest, now: Manifest) -> list[str]:
    """A line for each difference in what `inputs` records."""
    found = weights_differences(stored, now) + differences(stored.training, now.training)
    return found + differences(stored.data, now.data)


def weights_differences(stored: Manifest, now: Manifest) -> list[str]:
    """The differences in the base model and in the teacher."""
    found = model_differences(stored.model, now.model)
    if stored.model and bool(stored.teacher) != bool(now.teacher):
        return [*found, f"teacher_model: {'no longer' if stored.teacher else 'now'} given"]
    return found + [f"teacher's {line}" for line in model_differences(stored.teacher, now.teacher)]


def model_differences(stored: ModelRecord | None, now: ModelRecord | None) -> list[str]:
    """Two configs differ only if they describe different models, so a new spelling or label changes nothing."""
    found = differences(stored, now)
    if stored is None or now is None:
        return found
    before = stored.config if stored.config_is_whole else now.config | stored.config
    if before != now.config and read_architecture(before, "the run")[1] != read_architecture(now.config, "model")[1]:
        keys = [key for key in before | now.config if before.get(key) != now.config.get(key)]
        found += [f"base model {key}: {before.get(key)} -> {now.config.get(key)}" for key in keys]
    return found


def _training_record(spec: RunSpec, data: Data) -> TrainingRecord:
    assert data.train
    config, sizes = spec.config, UpdateSizes.of(spec.config, len(spec.devices))
    own, longest = spec.job.own_optimizer, min(data.train.longest_row, data.limits.context)
    objective = spec.job.own_objective
    # Taken once in a sweep, since using an objective may change its state.
    objective_code = objective and spec.reuse.get("objective digest", None, lambda: code_digest(objective))
    return TrainingRecord(
        objective=type(spec.objective).__name__,
        objective_code=objective_code,
        optimizer=optimizer.fingerprint(own, build_model(spec.base.spec, spec.options)) if own else config.opt_type,
        optimizer_state=_optimizer_state(config),
        restored_adapter=spec.base.adapter and spec.base.adapter.files().fingerprint(),
        restored_adapter_weights=spec.base.adapter and spec.base.adapter.files().digest(),
        trainable_parameters_mask=list(config.trainable_parameters_mask),
        quantize_experts=bool(config.lora.quantize_experts and config.lora.lora_weight_qtype),
        rows_per_update=sizes.full,
        ramp_up=[len(sizes.ramp), sum(sizes.ramp)],
        data_shares=[share for _, share in data.train.packing.mix] or None,
        max_target_length=longest if config.max_target_length == "auto" else config.max_target_length,
        num_iterations=config.rl.num_iterations if config.samples else None,
        packing=config.packing,
        share_prefixes=config.shares_prefixes,
        enable_data_shuffling=config.enable_data_shuffling,
        data_shuffle_seed=config.data_shuffle_seed,
        streaming=bool(data.stream),
    )


def _optimizer_state(config: Config) -> str | None:
    """The keys that change the shapes of the optimizer's state."""
    keys = ["mu_dtype=bfloat16"] if config.mu_dtype == "bfloat16" else []
    if config.skip_step_on_spikes:
        keys.append(f"skip_step_on_spikes=true skip_step_interval={config.skip_step_interval}")
    return " ".join(keys) or None


def _data_record(config: Config, data: Data) -> DataRecord:
    assert data.train
    split, files = data.train, list(data.train.source_digests)
    if config.chat_template_path and config.chat_template_path != SHIPPED_TEMPLATE:
        files.append(file_digest(Path(config.chat_template_path).expanduser()))
    return DataRecord(
        rules=cache.code_digest(),
        files=files,
        columns=dict(split.columns),
        longest_reply=int(split.examples.index["supervised"].max()),
        chat_template=data.renderer and _digest(repr(data.renderer.tokenizer.chat_template).encode()),
        tokens=f"{len(split.examples)} examples, digest {split.examples.fingerprint}",
        rows=_digest(split.rows.examples.tobytes() + split.rows.edges.tobytes()),
        streamed_files=data.stream and len(data.stream.sources),
        streamed_bytes=data.stream and sum(source.size for source in data.stream.sources),
    )


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
