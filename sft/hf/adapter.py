"""A PEFT adapter's folder: its config, its base model and its tokenizer."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

from sft.errors import UserError
from sft.hf.hub import ADAPTER_CONFIG, ADAPTER_FILE, TOKENIZER_FILES, WEIGHTS_FILE, WEIGHTS_INDEX, Repository
from sft.hf.tensors import TensorFiles

# With any of these, what the adapter computes is no fixed change of the base model's weights.
NOT_MERGEABLE = "layer_replication alora_invocation_tokens use_qalora use_bdlora arrow_config kasa_config"
# These starts change the base model's weights too, by a random or data-driven amount that the adapter does not record.
LOST_STARTS = re.compile("pissa_niter|loftq|corda|astra|lora_ga")
# These are merged, but the adapters that train here cannot have them.
NOT_TRAINABLE = "rank_pattern alpha_pattern modules_to_save lora_bias"
USUAL_TENSOR = re.compile(
    r"base_model\.model\.model\.layers\.\d+\.(self_attn|mlp|shared_mlp)\.(\w+_proj|\w+put_linear)"
    r"\.(lora_[AB]\.weight|lora_magnitude_vector)"
)


@dataclass(frozen=True)
class Adapter:
    repository: Repository
    content: dict[str, Any]

    @classmethod
    def open(cls, key: str, name: str, token: str | None, revision: str | None = None) -> "Adapter":
        repository = Repository.find(key, name, revision, token)
        if (content := repository.read_json(ADAPTER_CONFIG)) is None:
            raise UserError(
                f"{key}={name} has no {ADAPTER_CONFIG}. For a run's adapter: sft export merge=false. For MaxText's: "
                "its to_huggingface, with only lora.lora_restore_path."
            )
        refused = [name for name in NOT_MERGEABLE.split() if content.get(name)]
        if content.get("peft_type") not in ("LORA", "TRAINABLE_TOKENS"):
            refused.append("peft_type")
        if LOST_STARTS.match(str(content.get("init_lora_weights"))):
            refused.append("init_lora_weights")
        if refused:
            raise UserError(
                f"{key}={name}: {refused[0]}={content.get(refused[0])} is not supported. If peft can merge this "
                "adapter, do so there, and give the result as model=."
            )
        return cls(repository, content)

    def files(self) -> TensorFiles:
        if (path := self.repository.file(ADAPTER_FILE)) is None:
            raise UserError(f"{self.repository.setting} has no {ADAPTER_FILE}. Save it with safetensors.")
        return TensorFiles([path], self.repository.setting)

    @property
    def name(self) -> str:
        """The subject of a message about its tensors."""
        return f"The adapter {self.repository.location}"

    @property
    def base_keys(self) -> dict[str, Any]:
        """As in transformers, a whole model in the same local folder is the base."""
        repository = self.repository
        if repository.is_local and any(map(repository.file, (WEIGHTS_FILE, WEIGHTS_INDEX))):
            return {"model": repository.location, "revision": None}
        return {"model": self.content.get("base_model_name_or_path"), "revision": self.content.get("revision")}

    @property
    def tokenizer_keys(self) -> dict[str, Any]:
        """The keys that select the tokenizer, or else just the chat template, that was saved with the adapter."""
        repository = self.repository
        if any(map(repository.file, TOKENIZER_FILES)):
            return {"tokenizer_path": repository.location, "tokenizer_revision": repository.revision}
        template = repository.file("chat_template.jinja")
        return {"chat_template_path": str(template)} if template else {}

    @property
    def start(self) -> str | None:
        """`pissa` or `olora`, if training began by moving a part of each base weight into the adapter."""
        start = str(self.content.get("init_lora_weights")).lower()
        return start if start in ("pissa", "olora") else None

    @property
    def untrainable_key(self) -> str | None:
        """A key of its config that the adapters which train here cannot follow."""
        differs = {name: self.content.get(name) for name in NOT_TRAINABLE.split()}
        differs |= {"bias": self.content.get("bias", "none") != "none", "init_lora_weights": self.start}
        differs["peft_type"] = self.content["peft_type"] != "LORA"
        return next((name for name, value in differs.items() if value), None)

    def is_usual(self, base_config: dict[str, Any]) -> bool:
        """Whether it has one rank, and adapts the same projections in every layer and nothing else.

        Such an adapter can run beside its base, which then keeps its precision. Any other is merged into it.
        """
        matches = [USUAL_TENSOR.fullmatch(name) for name in self.files().tensors]
        if self.untrainable_key or not all(matches):
            return False
        counts = Counter(match.groups() for match in matches if match)
        return set(counts.values()) == {(base_config.get("text_config") or base_config).get("num_hidden_layers")}

    @property
    def fixed_keys(self) -> dict[str, Any]:
        """The `lora` keys under which it goes on training, without which its tensors would mean something else."""
        if key := self.untrainable_key:
            raise UserError(
                f"{self.repository.setting} cannot go on training with {key}={self.content.get(key)}. Give it as "
                "model= instead, which merges it into its base."
            )
        flags = {name: bool(self.content.get(name)) for name in ("use_rslora", "use_dora")}
        return flags | {
            "enable_lora": True,
            "lora_rank": self.content.get("r", 8),
            "lora_alpha": self.content.get("lora_alpha", 8),
        }

    @property
    def module_path(self) -> str:
        """A `lora.lora_module_path` for the projections that it adapts."""
        found = (re.search(r"layers\.\d+\.(.+)\.lora_A", name) for name in self.files().tensors)
        modules = {match[1] for match in found if match and not re.search(r"\bexperts(\.base_layer)?$", match[1])}
        modules |= {f"mlp.experts.{name.rpartition('.')[2]}" for name in self.content.get("target_parameters") or ()}
        return f"^({'|'.join(map(re.escape, sorted(modules)))})$"

    @property
    def token_rows(self) -> tuple[int, ...]:
        rows = self.content.get("trainable_token_indices") or ()
        return tuple(next(iter(rows.values())) if isinstance(rows, dict) else rows)
