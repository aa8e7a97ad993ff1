"""Keys that have an effect only together with another."""

import logging
from collections.abc import Callable, Collection

from sft.config.load import FIELDS, flatten
from sft.config.schema import EVAL_MESH_KEYS, Config

log = logging.getLogger(__name__)

# What some keys need, a test for it, and those keys.
NEEDS: list[tuple[str, Callable[[Config], object], str]] = [
    (
        "lora.enable_lora=true",
        lambda c: c.lora.enable_lora,
        "lora.lora_rank lora.lora_alpha lora.lora_module_path lora.lora_dropout lora.use_rslora lora.use_dora",
    ),
    ("lora.lora_weight_qtype", lambda c: c.lora.lora_weight_qtype, "lora.quantize_experts"),
    (
        "enable_rampup_batch_size=true",
        lambda c: c.enable_rampup_batch_size,
        "per_device_batch_size_start per_device_batch_size_increment global_rampup_samples",
    ),
    ("use_dpo=false", lambda c: not (c.use_dpo and c.lora.lora_dropout), "lora.lora_dropout"),
    ("use_dpo=true", lambda c: c.use_dpo, "dpo.algo"),
    ("use_dpo=true dpo.algo=dpo", lambda c: c.use_dpo and c.dpo.algo == "dpo", "dpo.dpo_beta dpo.dpo_label_smoothing"),
    ("use_dpo=true dpo.algo=orpo", lambda c: c.use_dpo and c.dpo.algo == "orpo", "dpo.orpo_lambda"),
    ("load_parameters_path", lambda c: c.load_parameters_path or not c.rope_type, "rope_type"),
    (
        "reward or distill_on_policy=true",
        lambda c: c.samples,
        "rl.num_generations rl.max_new_tokens rl.temperature rl.num_iterations",
    ),
    ("reward", lambda c: c.reward, "rl.grpo_beta"),
    ("reward and rl.num_iterations above 1", lambda c: c.reward and c.rl.num_iterations > 1, "rl.grpo_epsilon"),
    ("reward left unset", lambda c: not (c.reward and c.lora.lora_dropout), "lora.lora_dropout"),
    ("distill_on_policy=false", lambda c: not c.distill_on_policy, "distill_alpha"),
    (
        "formatting_func_path",
        lambda c: c.formatting_func_path or not c.formatting_func_kwargs,
        "formatting_func_kwargs",
    ),
    ("teacher_model", lambda c: c.teacher_model, "teacher_revision distill_alpha distill_temperature"),
    (
        "opt_type=adamw or muon",
        lambda c: c.opt_type in ("adamw", "muon"),
        "adam_b1 adam_b2 adam_eps adam_weight_decay mu_dtype",
    ),
    ("skip_step_on_spikes=true", lambda c: c.skip_step_on_spikes, "skip_step_interval skip_step_scaling_factor"),
    ("eval_metrics, or tool calls in the eval data", lambda c: c.all_eval_metrics, "eval_max_new_tokens"),
    ("lr_schedule_type=wsd", lambda c: c.lr_schedule_type == "wsd", "wsd_decay_steps_fraction"),
    ("an lr_schedule_type that decays", lambda c: c.lr_schedule_type != "constant", "learning_rate_final_fraction"),
    ("packing=true", lambda c: c.packing or not c.share_prefixes, "share_prefixes"),
    ("steps left unset", lambda c: not c.steps, "num_epoch"),
    (
        "enable_data_shuffling=true",
        lambda c: c.enable_data_shuffling or c.samples or c.dataset_type == "synthetic",
        "data_shuffle_seed",
    ),
    (
        "weights=random or lora.enable_lora=true",
        lambda c: c.weights == "random" or c.lora.enable_lora,
        "init_weights_seed",
    ),
    (
        "eval_file and a positive eval_interval",
        lambda c: c.evaluates,
        "eval_steps eval_per_device_batch_size eval_metrics eval_sets best_metric greater_is_better",
    ),
    (
        "eval_file",
        lambda c: c.has_eval_data or c.is_demo or c.evaluates,
        "custom_mesh_and_rule_for_eval logical_axis_rules_for_eval eval_data_columns " + " ".join(EVAL_MESH_KEYS),
    ),
    (
        "report_prompts above 0",
        lambda c: c.report_prompts,
        "report_max_new_tokens report_seconds",
    ),
    (
        "ici_expert_parallelism",
        lambda c: c.ici_expert_parallelism * c.dcn_expert_parallelism * (c.ici_expert_parallelism_for_eval or 1) != 1,
        "use_ring_of_experts",
    ),
    (
        "enable_checkpointing=true",
        lambda c: c.enable_checkpointing,
        "checkpoint_period checkpoint_seconds max_num_checkpoints_to_keep",
    ),
    ("profiler=xplane", lambda c: c.profiler, "skip_first_n_steps_for_profiler profiler_steps"),
    ("enable_wandb=true", lambda c: c.enable_wandb, "wandb_project_name"),
    (
        "text data, in place of dataset_type=synthetic",
        lambda c: c.dataset_type != "synthetic",
        "tokenizer_path chat_template_path chat_template_kwargs train_data_columns data_encoding skip_bad_rows "
        "system_prompt prompt_template streaming",
    ),
]


def warn_of_unused_keys(config: Config, given: Collection[str]) -> None:
    values = flatten(config.model_dump())
    # A run's config.yml lists every key, and MaxText's sft.yml the adapter's. There, only a changed value is meant.
    is_listing = "lora.lora_weight_qtype" in given and not config.lora.lora_weight_qtype
    for needed, holds, keys in NEEDS:
        meant = [
            key for key in keys.split() if key in given and not (is_listing and values[key] == FIELDS[key].default)
        ]
        if meant and not holds(config):
            log.warning("%s has no effect without %s.", " and ".join(meant), needed)
