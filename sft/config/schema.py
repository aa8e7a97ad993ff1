"""Every key, with its default and meaning. Names follow MaxText."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue, model_validator

from sft.config.presets import find_preset
from sft.config.urls import URL, bucket_url

SAMPLING_KEYS = ("max_new_tokens", "temperature", "top_p", "top_k", "seed", "n", "stop", "logprobs")
# These differ between the processes of a job, or between attempts at it, without making it another run.
PROCESS_KEYS = {"coordinator_address", "num_processes", "process_id", "jax_cache_dir", "data_cache_dir", "check_memory"}
AUTO_ROW_LENGTH = 1024
NEED_NO_REFERENCE = ("valid_json",)  # Of the built-in scores.
SHIPPED_TEMPLATE = "plain"
MESH_AXES = ("data", "fsdp", "expert", "context", "tensor")
EVAL_MESH_KEYS = tuple(f"ici_{axis}_parallelism_for_eval" for axis in MESH_AXES)

Count = Annotated[int, Field(ge=1)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]
Dtype = Literal["auto", "float32", "bfloat16"]
Step = int | Literal["best", "last"] | None
"""A checkpoint of a run. None is the best if the run was trained for that, and otherwise the last."""
Several = Annotated[tuple[str, ...], Field(min_length=1)]
AxisRules = tuple[tuple[str, str | tuple[str, ...] | None], ...]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)


class LoraConfig(Section):
    enable_lora: bool = False
    """Freeze the model and train low-rank adapters. Any other `lora` key turns this on, unless it is set to false."""
    lora_rank: Count = 8
    """Rank of each adapter."""
    lora_alpha: Positive | None = None
    """An adapter's output is scaled by alpha / rank. Unset: twice the rank."""
    lora_module_path: str | None = None
    """Regular expression that picks projections, such as `q_proj|v_proj`. Unset: all but those of routed `experts`."""
    lora_weight_qtype: Literal["nf4", "int8"] | None = None
    """Hold the frozen projections in 4 or 8 bits (QLoRA)."""
    quantize_experts: bool = True
    """With `lora.lora_weight_qtype`, quantize the routed experts too, which are most of such a model."""
    lora_dropout: Decay = 0.0
    """Share of an adapter's inputs that are dropped in training."""
    use_rslora: bool = False
    """Scale by alpha / sqrt(rank) instead (rank-stabilized LoRA)."""
    use_dora: bool = False
    """Also train the length of each adapted row (DoRA)."""
    lora_restore_path: str | None = None
    """A PEFT adapter, as a folder or a Hub id, to go on training. Its rank, alpha and projections are used."""

    @property
    def alpha(self) -> float:
        return self.lora_alpha or 2.0 * self.lora_rank

    @property
    def scale(self) -> float:
        return self.alpha / self.lora_rank ** (0.5 if self.use_rslora else 1)


class ModelKeys(Section):
    """Model"""

    model: str
    """A preset, a Hub id, a Hugging Face folder, a PEFT adapter or a run folder. `model_name` is an alias."""
    revision: str | None = None
    """A branch, tag or commit of the model's Hub repository, or a run's step. A run keeps to what it first loaded."""
    hf_access_token: Annotated[str | None, Field(exclude=True, repr=False)] = None
    """A Hub token, which is never stored or shown. Unset: `HF_TOKEN`, or the one from `hf auth login`."""
    weights: Literal["pretrained", "random"] = "pretrained"
    """`random` takes only the model's shape, and downloads no weights."""
    load_parameters_path: str | None = None
    """A MaxText checkpoint, such as `gs://bucket/0/items`. `model` then gives only the config and the tokenizer."""
    rope_type: Literal["default", "llama3.1"] | None = None
    """The order of a head's values in MaxText's checkpoints. Unset: `llama3.1` for Llama 3.1 and 3.2."""
    init_weights_seed: Seed = 0
    """Seed of random weights and of LoRA adapters."""
    tokenizer_path: str | None = None
    """Hub id or folder of the tokenizer. Unset: the model's."""
    tokenizer_revision: str | None = None
    """As `revision`, for `tokenizer_path`."""
    chat_template_path: str | None = None
    """A Jinja file, JSON with `chat_template`, or `plain` for the shipped one. Unset: the tokenizer's, else `plain`."""
    chat_template_kwargs: dict[str, JsonValue] | None = None
    """Variables for the template, such as `"{enable_thinking: false}"`. Generation and the export keep them."""
    add_tokens: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    """New tokens, such as `"[<ticket>, <end>]"`. Their rows start at the mean, and train with LoRA too."""
    trainable_parameters_mask: tuple[str, ...] = ()
    """Regular expressions for the tensors that train, such as `"[self_attn, layers.29.]"`. Unset: all."""
    freeze_vision_encoder_params: bool = True
    """False trains the vision tower and its projector too: through adapters with LoRA, and otherwise in full."""
    max_image_size: Count | None = None
    """The longest side, in pixels, that images are scaled to. Unset: chosen from the data, and kept by the run."""
    dtype: Dtype = "auto"
    """Precision of computation. `auto`: bfloat16 on accelerators, float32 on CPU."""
    cpu_matmul_dtype: Dtype = "auto"
    """Precision of a train step's matmul factors, on a CPU with bfloat16 instructions. Sums, eval and generation stay
    float32. `auto`: bfloat16 for supervised fine-tuning with `dtype=auto`."""
    weight_dtype: Dtype = "auto"
    """Precision of stored weights. `auto`: float32, but a frozen base is bfloat16 where that changes no matmul."""
    attention: Literal["autoselected", "dot_product", "flash"] = "autoselected"
    """`autoselected`: the device's fused kernel, if one applies. `flash` insists; `dot_product` is plain JAX."""
    remat_policy: Literal["auto", "none", "minimal", "full", "offload"] = "auto"
    """`auto` is the first that fits: `minimal` keeps projections, `full` layer inputs, `offload` those on the host."""
    check_memory: bool = True
    """Refuse a run whose estimated memory exceeds the machine's."""
    lora: LoraConfig = LoraConfig()


class DataKeys(Section):
    """Data"""

    train_file: str | Several | Annotated[dict[str, Positive], Field(min_length=1)] | None = None
    """A file, folder or glob; a list; or shares of the examples: `"{a.jsonl: 3, b.csv: 1}"`. Unset: the demo set."""
    eval_file: str | Several | Annotated[dict[str, str], Field(min_length=1)] | None = None
    """Held-out data. A list, or `"{name: a.csv}"`, is also scored by set. Unset: the `valid` files of `train_file`."""
    eval_sets: dict[str, dict[str, Any]] | None = None
    """Sets that are scored apart, with keys of their own: `"{general: {eval_metrics: chrf, system_prompt: ''}}"`."""
    system_prompt: str | None = None
    """For the rows that have none. The run keeps it for generating, predicting and exporting."""
    system_prompt_file: str | None = None
    """A text file that holds `system_prompt`."""
    eval_holdout_fraction: Decay = 0.0
    """About this share of the training prompts is held out for eval, each with all of its rows."""
    hf_path: str | None = None
    """A data set for `datasets.load_dataset`, in place of `train_file`."""
    hf_name: str | None = None
    """The configuration of `hf_path`."""
    hf_data_dir: str | None = None
    """The folder of `hf_path` that holds the data files."""
    train_split: str = "train"
    """The split of `hf_path` to train on."""
    hf_eval_split: str | None = None
    """The split of `hf_path` to evaluate on."""
    train_data_columns: Annotated[tuple[str, ...], Field(max_length=3)] = ()
    """For data of no known shape: `column`, `prompt,reply` or `system,prompt,reply`. See `prompt_template` too."""
    eval_data_columns: Annotated[tuple[str, ...], Field(max_length=3)] = ()
    """The same for the eval data. Unset: `train_data_columns`."""
    prompt_template: str | None = None
    """Builds the prompt from a row's columns, such as `"{title}: {body}"`. The run keeps it for predicting."""
    formatting_func_path: str | None = None
    """A function that rewrites each row, as `file.py:function` or `module.function`. It takes and returns a dict."""
    formatting_func_kwargs: dict[str, JsonValue] | None = None
    """Its other arguments. `template_path` names a JSON file, whose content it gets as `template_config`."""
    train_image_column: tuple[str, ...] = ()
    """The column or columns with a row's images; `none` leaves them out. Unset: `image`, `images` or one of paths."""
    data_encoding: str | None = None
    """The encoding of text files, such as `cp1251`. Unset: detected from each file's first 4 MiB."""
    skip_bad_rows: bool = False
    """Skip and count rows that cannot be used, instead of stopping at the first."""
    use_dpo: bool = False
    """Learn from pairs of a chosen and a rejected reply: see the `dpo` keys."""
    dataset_type: Literal["auto", "hf", "synthetic"] = "auto"
    """`synthetic` is random tokens, and needs no tokenizer. `hf` is the same as `auto`."""
    sft_train_on_completion_only: bool = True
    """Supervise assistant turns only, not every token."""
    packing: bool = True
    """Put several examples in one row. None sees another."""
    share_prefixes: bool = True
    """With packing, compute a prefix that a row's examples share, such as a system prompt, only once."""
    max_target_length: Annotated[int, Field(ge=2)] | Literal["auto"] = "auto"
    """Tokens in a row. `auto` follows the data and cuts nothing. With a number, what cannot be split to fit is cut."""
    enable_data_shuffling: bool = True
    """Shuffle each epoch. False keeps file order."""
    data_shuffle_seed: Seed = 0
    """Seed of the shuffle."""
    streaming: bool = False
    """Read the training data as the run goes, with no first pass and in flat memory. Needs `steps`. Allows `gs://`."""
    data_cache_dir: str | None = "~/.cache/sft-jax/tokens"
    """Where images' features, and the tokens of data over 1 MiB, are kept between runs; empty turns that off."""

    def files(self, split: str) -> tuple[str, ...]:
        """The paths in `train_file` or `eval_file`."""
        given = getattr(self, f"{split}_file")
        if split == "eval" and isinstance(given, dict):
            return tuple(given.values())
        return (given,) if isinstance(given, str) else tuple(given or ())

    @property
    def is_demo(self) -> bool:
        return not (self.train_file or self.hf_path) and self.dataset_type != "synthetic"

    @property
    def recipe(self) -> str | None:
        """Made-up data has fixed training settings, in this file of configs/recipes."""
        if self.dataset_type == "synthetic":
            return "synthetic"
        return "demo" if self.is_demo else None

    @property
    def has_eval_data(self) -> bool:
        return bool(self.eval_file or self.hf_eval_split or self.eval_holdout_fraction)

    @property
    def row_length(self) -> int:
        """Tokens in a row, as far as that is known without the data."""
        return AUTO_ROW_LENGTH if self.max_target_length == "auto" else self.max_target_length

    @property
    def shares_prefixes(self) -> bool:
        return self.share_prefixes and (self.packing or self.use_dpo)

    @property
    def shuffle_seed(self) -> int | None:
        return self.data_shuffle_seed if self.enable_data_shuffling else None


class BatchKeys(Section):
    """Length and batch"""

    steps: Count | None = None
    """Optimizer updates; the data repeats as needed. Unset: as many as `num_epoch` takes."""
    num_epoch: Positive = 1
    """Passes over the data, when `steps` is unset. If neither is given, a small data set gets more than one."""
    per_device_batch_size: Positive = 1
    """Rows in a batch, divided by the number of devices. If not given, accelerators take more where the data allows."""
    gradient_accumulation_steps: Count = 1
    """Batches in one update, weighted by their supervised tokens. `auto` stands for `split_batch_to_fit=true`."""
    split_batch_to_fit: bool = False
    """Keep the update's size, and accumulate it in as many parts as memory needs."""
    enable_rampup_batch_size: bool = False
    """Grow the batch to `per_device_batch_size` at the start of the run."""
    per_device_batch_size_start: Positive = 4
    """Where the ramp-up starts."""
    per_device_batch_size_increment: Positive = 2
    """How much each stage of the ramp-up adds."""
    global_rampup_samples: Count = 500
    """Rows that the ramp-up lasts, shared evenly by its stages."""


class OptimizerKeys(Section):
    """Optimizer"""

    opt_type: Literal["adamw", "muon", "adafactor", "sgd"] = "adamw"
    """From optax. `muon` is for the layers' matrices, with AdamW for the rest, and takes AdamW's learning rates."""
    learning_rate: NonNegative | None = None
    """Peak learning rate. Unset: chosen from the model's width, higher with LoRA, and lower with `reward`."""
    lr_schedule_type: Literal["cosine", "linear", "wsd", "constant"] = "cosine"
    """What follows the warm-up. `linear` is TRL's default; `wsd` holds the peak, then falls in a line."""
    warmup_steps_fraction: Fraction | None = None
    """Share of the steps spent rising from 0. Unset: 0.1, and no faster than over 10 steps; 0 for `constant`."""
    learning_rate_final_fraction: Fraction = 0.1
    """Where the decay ends, as a share of the peak. For `linear` the default is 0."""
    wsd_decay_steps_fraction: Fraction = 0.1
    """Share of the steps in which `wsd` falls."""
    adam_b1: Decay = 0.9
    """Decay of the first moment."""
    adam_b2: Decay = 0.999
    """Decay of the second moment."""
    adam_eps: Positive = 1e-8
    """Added to the root of the second moment."""
    adam_weight_decay: NonNegative = 0.0
    """Decoupled weight decay, on every trained parameter."""
    mu_dtype: Literal["float32", "bfloat16"] | None = None
    """Precision of the first moment. Unset: float32."""
    optimizer_memory_host_offload: bool | None = None
    """Keep the optimizer's state in the host's memory. Unset: only if an accelerator has no room for it."""
    skip_step_on_spikes: bool = False
    """Skip an update whose loss or gradient norm is far above those of the last steps."""
    skip_step_interval: Annotated[int, Field(ge=4)] = 128
    """How many steps those are. Nothing is skipped in the first half of that many."""
    skip_step_scaling_factor: Positive = 6.0
    """How many standard deviations above their mean count as a spike."""
    gradient_clipping_threshold: NonNegative = 1.0
    """Largest global gradient norm; 0 turns clipping off."""


class EvalKeys(Section):
    """Eval"""

    eval_interval: int | None = None
    """Evaluate at step 0, at each multiple, and at the end; -1 is never. Unset: chosen from the run's length."""
    eval_steps: int = -1
    """Evaluate on the first N batches; -1 is all."""
    eval_per_device_batch_size: Positive | None = None
    """May be a fraction. Unset: as for training."""
    target_eval_loss: NonNegative = 0.0
    """Stop once eval loss is at or below this; 0 is never."""
    eval_metrics: tuple[str, ...] = ()
    """Scores of answers, such as exact_match or `file.py:function`. Unset: tool_calls, if the eval data has calls."""
    eval_max_new_tokens: Count | None = None
    """Longest answer for `eval_metrics`. Unset: somewhat more than the longest reference."""
    best_metric: str = "avg_loss"
    """The eval value that picks the best checkpoint. If it is given, later commands use that one by default."""
    greater_is_better: bool | None = None
    """Whether `best_metric` should be high. Unset: a loss should be low, and your own function is tried out."""
    early_stopping_patience: Count | None = None
    """Stop after this many evals in a row with no new best."""


class DpoConfig(Section):
    algo: Literal["dpo", "orpo"] = "dpo"
    """ORPO needs no reference model, and also learns the chosen reply."""
    dpo_beta: Positive = 0.1
    """A higher value keeps the model nearer to its reference."""
    dpo_label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = 0.0
    """Share of the pairs that are taken to be ranked wrongly."""
    orpo_lambda: NonNegative = 0.1
    """Weight of ORPO's odds-ratio loss beside the chosen reply's cross-entropy."""


class RlConfig(Section):
    num_generations: Annotated[int, Field(ge=1, le=1024)] = 8
    """Replies that are sampled for each prompt. The batch keys count prompts."""
    max_new_tokens: Count = 512
    """The longest sampled reply."""
    temperature: Positive = 1.0
    """Of the sampling."""
    grpo_beta: NonNegative = 0.0
    """Weight of the KL divergence from the model at step 0. Above 0, a copy of the trained weights is held."""
    grpo_epsilon: Positive = 0.2
    """A token's probability ratio is clipped this far from 1, which matters with `rl.num_iterations`."""
    num_iterations: Count = 1
    """Updates that learn from the same samples."""


class ObjectiveKeys(Section):
    """Loss, preferences, rewards and distillation"""

    load_balance_loss_weight: NonNegative | None = None
    """Weight of the routers' balancing loss. Unset: the model's own when all weights train, if its config asks."""
    dpo: DpoConfig = DpoConfig()
    reward: tuple[str, ...] = ()
    """Learn by GRPO from the sum of these: built-in scores such as final_number, or `file.py:function`."""
    rl: RlConfig = RlConfig()
    teacher_model: str | None = None
    """A frozen model with the same vocabulary, whose next-token probabilities are learned. In any form of `model`."""
    teacher_revision: str | None = None
    """As `revision`, for `teacher_model`."""
    distill_alpha: Fraction = 0.5
    """Weight of the teacher's part of the loss. Cross-entropy gets the rest."""
    distill_temperature: Positive = 1.0
    """Divides both models' logits in the teacher's part."""
    distill_on_policy: bool = False
    """The model samples its own replies, and learns from the teacher by reverse KL on their tokens."""

    @property
    def samples(self) -> bool:
        """Whether the data gives only prompts, and the replies to learn from are sampled."""
        return bool(self.reward) or self.distill_on_policy


class ShardingKeys(Section):
    """Sharding"""

    ici_data_parallelism: int = 1
    """Devices of a slice that each hold all the weights."""
    ici_fsdp_parallelism: int = -1
    """Devices that split the weights and the batch. On any one axis, -1 is whatever is left."""
    ici_tensor_parallelism: int = 1
    """Devices that split the heads, the MLP and the vocabulary."""
    ici_context_parallelism: int = 1
    """Devices that split the sequence."""
    ici_expert_parallelism: int = 1
    """Devices that split the experts, and act as fsdp elsewhere."""
    ici_data_parallelism_for_eval: int | None = None
    """Any `_for_eval` size gives eval a mesh of its own, with a copy of the weights. Unset: 1."""
    ici_fsdp_parallelism_for_eval: int | None = None
    """As `ici_fsdp_parallelism`, for that mesh. Unset: -1."""
    ici_tensor_parallelism_for_eval: int | None = None
    """As `ici_tensor_parallelism`, for that mesh. Unset: 1."""
    ici_context_parallelism_for_eval: int | None = None
    """As `ici_context_parallelism`, for that mesh. Unset: 1."""
    ici_expert_parallelism_for_eval: int | None = None
    """As `ici_expert_parallelism`, for that mesh. Unset: 1."""
    dcn_data_parallelism: int = -1
    """As `ici_data_parallelism`, across slices."""
    dcn_fsdp_parallelism: int = 1
    """As `ici_fsdp_parallelism`, across slices."""
    dcn_tensor_parallelism: int = 1
    """As `ici_tensor_parallelism`, across slices."""
    dcn_context_parallelism: int = 1
    """As `ici_context_parallelism`, across slices."""
    dcn_expert_parallelism: int = 1
    """As `ici_expert_parallelism`, across slices."""
    custom_mesh_and_rule: str | None = None
    """A rule set's name, or a YAML file like those in configs/rules."""
    logical_axis_rules: AxisRules = ()
    """Pairs of a logical axis and its mesh axes, which override the rule set's."""
    custom_mesh_and_rule_for_eval: str | None = None
    """The rule set for eval. Unset: the train rules."""
    logical_axis_rules_for_eval: AxisRules = ()
    """Overrides for eval."""
    use_ring_of_experts: bool = False
    """Gather tokens over the expert axis and reduce-scatter the results, instead of all-to-all."""
    debug_sharding: bool = False
    """Print the train and eval layouts."""
    coordinator_address: str | None = None
    """`host:port` of process 0. Found by itself on a TPU pod or under Slurm."""
    num_processes: Count | None = None
    """Processes in the job."""
    process_id: Annotated[int, Field(ge=0)] | None = None
    """This process's index."""

    @property
    def has_eval_mesh(self) -> bool:
        return any(getattr(self, key) is not None for key in EVAL_MESH_KEYS)


class OutputKeys(Section):
    """Output"""

    base_output_directory: str = "runs"
    """Holds the run folders: a local or mounted folder, or a `gs://` URL."""
    run_name: str | None = None
    """The run's folder. Unset: made from the settings, so the same command finds it again."""
    enable_checkpointing: bool = True
    """Save the trained weights and the optimizer."""
    checkpoint_period: Count = 500
    """Steps between checkpoints. The last step is saved too."""
    checkpoint_seconds: NonNegative = 600
    """Also save once this long has passed since the last checkpoint; 0 turns that off."""
    max_num_checkpoints_to_keep: Count = 2
    """How many of the newest checkpoints stay."""
    jax_cache_dir: str | None = "~/.cache/sft-jax/compiled"
    """Where compiled steps are kept between runs; empty turns that off."""
    profiler: Literal["xplane"] | None = None
    """Write a trace into the run's tensorboard folder."""
    skip_first_n_steps_for_profiler: Annotated[int, Field(ge=0)] = 1
    """Steps before the trace starts."""
    profiler_steps: Count = 5
    """Steps in the trace."""
    report_prompts: Annotated[int, Field(ge=0)] = 4
    """Eval prompts that the base model and the tuned one answer for the report. 0 turns off all answers, and drift."""
    report_max_new_tokens: Count = 256
    """Longest answer for the report. Prompts with a longer reference are passed over."""
    report_seconds: Positive = 60
    """Time that each of the two models gets for all its answers, not counting compiling."""
    enable_wandb: bool = False
    """Also send metrics to Weights & Biases. Needs the `wandb` extra."""
    wandb_project_name: str = "sft"
    """The Weights & Biases project."""


# pydantic lists the last base's fields first.
class Config(OutputKeys, ShardingKeys, ObjectiveKeys, EvalKeys, OptimizerKeys, BatchKeys, DataKeys, ModelKeys):
    """The value of every key for one job. `setup/settings.py` builds it."""

    @property
    def evaluates(self) -> bool:
        return self.has_eval_data if self.eval_interval is None else self.eval_interval > 0

    def eval_metrics_of(self, set_name: str) -> tuple[str, ...]:
        return tuple((self.eval_sets or {}).get(set_name, {}).get("eval_metrics", self.eval_metrics))

    @property
    def all_eval_metrics(self) -> tuple[str, ...]:
        """`eval_metrics`, and those of `eval_sets`."""
        of_sets = (entry for name in self.eval_sets or () for entry in self.eval_metrics_of(name))
        return tuple(dict.fromkeys([*self.eval_metrics, *of_sets]))

    @property
    def needs_references(self) -> bool:
        """For a run that samples: whether a score compares a reply with its row's reference."""
        entries = [*(entry for entry in self.reward if ":" not in entry), *self.all_eval_metrics]
        return any(entry not in NEED_NO_REFERENCE for entry in entries)

    @property
    def teacher(self) -> ModelKeys | None:
        """The keys that load `teacher_model`, if there is one."""
        if not self.teacher_model:
            return None
        preset = find_preset(self.teacher_model)
        is_only_a_shape = preset and preset.repo is None
        shared = ("hf_access_token", "init_weights_seed", "dtype", "attention", "remat_policy")
        return ModelKeys(
            model=self.teacher_model,
            revision=self.teacher_revision,
            weights=self.weights if is_only_a_shape else "pretrained",
            **{key: getattr(self, key) for key in shared},
        )

    @model_validator(mode="after")
    def _check_sampling_keys(self) -> Self:
        if not self.samples:
            return self
        key = "reward" if self.reward else "distill_on_policy"
        if self.distill_on_policy and not (self.teacher_model or self.reward):
            raise ValueError("distill_on_policy=true needs teacher_model.")
        for other, is_given in {
            "use_dpo": self.use_dpo,
            "distill_on_policy": self.reward and self.distill_on_policy,
            "teacher_model": self.reward and self.teacher_model,
            "formatting_func_path": self.formatting_func_path,
            "dataset_type=synthetic": self.dataset_type == "synthetic",
            "sft_train_on_completion_only=false": not self.sft_train_on_completion_only,
        }.items():
            if is_given:
                raise ValueError(f"{key} and {other} cannot be used together. Give only one.")
        if self.is_demo and not self.eval_file:
            raise ValueError(f"{key} needs prompts to sample replies to. Set train_file.")
        if self.reward and self.rl.num_generations == 1:
            raise ValueError("rl.num_generations=1: GRPO compares the replies to a prompt, so it needs 2 or more.")
        return self

    @model_validator(mode="after")
    def _check_keys_agree(self) -> Self:
        parallelism = [f"{net}_{axis}_parallelism" for net in ("ici", "dcn") for axis in MESH_AXES]
        for key in ("eval_interval", "eval_steps", *parallelism, *EVAL_MESH_KEYS):
            value = getattr(self, key)
            if value is not None and value != -1 and value < 1:
                raise ValueError(f"{key}={value}: use a positive number, or -1.")
        synthetic = ["dataset_type=synthetic"] if self.dataset_type == "synthetic" else []
        for keys in (("train_file", "hf_path"), ("eval_file", "hf_eval_split", "eval_holdout_fraction")):
            if len(given := synthetic + [key for key in keys if getattr(self, key)]) > 1:
                raise ValueError(f"{' and '.join(given)} each name the data. Give only one.")
        if not self.hf_path and (self.hf_eval_split or self.hf_name or self.hf_data_dir or self.train_split != "train"):
            raise ValueError(
                "hf_eval_split, hf_name, hf_data_dir and train_split need hf_path. For files, use train_file and "
                "eval_file."
            )
        if self.lora.lora_weight_qtype and not self.lora.enable_lora:
            raise ValueError("lora.lora_weight_qtype needs lora.enable_lora=true: quantized weights cannot be trained.")
        for keys, are_given in {
            "trainable_parameters_mask and lora.enable_lora": self.trainable_parameters_mask and self.lora.enable_lora,
            "load_parameters_path and weights=random": self.load_parameters_path and self.weights == "random",
            "formatting_func_path and prompt_template": self.formatting_func_path and self.prompt_template,
            "system_prompt and system_prompt_file": self.system_prompt and self.system_prompt_file,
            "use_dpo and teacher_model": self.use_dpo and self.teacher_model,
            "use_dpo and dataset_type=synthetic": self.use_dpo and synthetic,
            "eval_metrics and dataset_type=synthetic": self.eval_metrics and synthetic,
            "gradient_accumulation_steps=auto and a ramp-up": self.split_batch_to_fit and self.enable_rampup_batch_size,
        }.items():
            if are_given:
                raise ValueError(f"{keys} cannot be used together. Give only one.")
        if self.eval_sets and (self.hf_eval_split or self.eval_holdout_fraction or synthetic):
            raise ValueError("eval_sets names sets of eval_file. Give the eval data as eval_file.")
        if self.use_dpo and self.is_demo and not self.eval_file:
            raise ValueError("use_dpo=true needs pairs of a chosen and a rejected reply. Set train_file.")
        if self.run_name in (".", "..") or "/" in (self.run_name or ""):
            raise ValueError(f"run_name={self.run_name} must be a plain name. Put folders in base_output_directory.")
        for key in ("base_output_directory", "jax_cache_dir"):
            bucket_url(key, getattr(self, key) or "")
        if URL.fullmatch(self.data_cache_dir or ""):
            raise ValueError(f"data_cache_dir={self.data_cache_dir} must be a local folder.")
        if self.coordinator_address and not self.coordinator_address.rpartition(":")[2].isdigit():
            raise ValueError(f"coordinator_address={self.coordinator_address} must be written host:port.")
        for name in self.chat_template_kwargs or {}:
            if not name.isidentifier() or name in ("messages", "tools", "add_generation_prompt"):
                raise ValueError(f"chat_template_kwargs cannot set {name!r}. Give variables that the template reads.")
        try:
            "".encode(self.data_encoding or "utf-8")
        except LookupError as error:
            raise ValueError(f"data_encoding={self.data_encoding} is not known. Try utf-8, cp1252 or gbk.") from error
        if self.tokenizer_revision and not self.tokenizer_path:
            raise ValueError("tokenizer_revision needs tokenizer_path. The model's own tokenizer follows revision.")
        if self.enable_rampup_batch_size:
            start, increment = self.per_device_batch_size_start, self.per_device_batch_size_increment
            stages = (self.per_device_batch_size - start) / increment
            if stages <= 0 or abs(stages - round(stages)) > 1e-6:
                raise ValueError(
                    f"per_device_batch_size_start={start:g} plus one or more times per_device_batch_size_increment="
                    f"{increment:g} must equal per_device_batch_size={self.per_device_batch_size:g}."
                )
        return self
