"""A model's LoRA adapters as the tensors and targets of a peft adapter, and back."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from flax import nnx

from sft.errors import UserError
from sft.hf.tensors import TensorFiles, text_model_name
from sft.models.decoder import Decoder, TokenRows
from sft.models.families.common import VISION_TENSORS, Family
from sft.models.families.parts import Part, fuse
from sft.models.lazy import Index, LazyArray
from sft.models.moe import EXPERT_PROJECTIONS
from sft.models.weights import stored_parts

PREFIX, ROWS_SUFFIX = "base_model.model.", ".token_adapter.trainable_tokens_delta"


@dataclass(frozen=True)
class PeftFormat:
    model: Decoder
    """Its values are `LazyArray`s."""
    family: Family
    is_wrapped: bool
    """peft loads the adapter onto the base model as it is stored, with its vision tower if it has one."""

    def tensors(self) -> dict[str, np.ndarray]:
        found = {
            PREFIX + self._module(part.name): fuse([(part, _read(variable, *index))])
            for variable, parts in self._dense()
            for index, part in parts.items()
        }
        for names, a, parts in self._experts():
            for layer_index, at in enumerate(names):
                found[f"{at}lora_A.weight"] = _read(a, layer_index).mT.reshape(-1, a.shape[2])
                b = fuse([(part, _read(variable, layer_index).mT) for variable, part in parts])
                found[f"{at}lora_B.weight"] = b.transpose(1, 2, 0).reshape(b.shape[1], -1)
        for variable, name, base in self._token_rows():
            found[f"{PREFIX}{name}{ROWS_SUFFIX}"] = base + _read(variable)
        return found

    def targets(self) -> dict[str, Any]:
        """The keys of `adapter_config.json` that say where the adapters are."""
        names = {self._module(part.name) for _, parts in self._dense() for part in parts.values()}
        found: dict[str, Any] = {"target_modules": sorted({name.rpartition(".lora_")[0] for name in names})}
        experts = {
            f"{self._module(self._experts_module().format(layer))}.{projection}"
            for projection, layers, _ in self._expert_adapters()
            for layer in layers
        }
        found |= {"target_parameters": sorted(experts)} if experts else {}
        rows = {self._table_module(path): self.model.token_rows for path, _, _ in self.model.parameters(TokenRows)}
        return found | ({"trainable_token_indices": rows} if rows else {})

    def fill(self, files: TensorFiles) -> None:
        """The inverse of `tensors`. The file must hold exactly the adapters that the model has."""
        unread = set(files.tensors)

        def read(name: str) -> np.ndarray:
            if (name := text_model_name(name)) not in files.tensors:
                raise UserError(f"{files.where} lacks {name}. Merge it in peft, and give the result as model=.")
            unread.discard(name)
            return files.read(name).astype(np.float32)

        try:
            self._fill(read)
        except ValueError as error:
            raise UserError(f"{files.where} does not fit this base model: {error}") from error
        if unread:
            raise UserError(f"{files.where} has {min(unread)}, which no adapter here takes. Merge it in peft instead.")

    def _fill(self, read: Callable[[str], np.ndarray]) -> None:
        for variable, parts in self._dense():
            _assign(variable, ((i, at.take(read(PREFIX + at.name))) for i, at in parts.items()))
        for names, a, parts in self._experts():
            _, experts, _, rank = a.shape
            by_layer = [read(f"{at}lora_A.weight").reshape(experts, rank, -1).mT for at in names]
            _assign(a, (((layer_index,), x) for layer_index, x in enumerate(by_layer)))
            by_layer = [read(f"{at}lora_B.weight").reshape(-1, rank, experts).transpose(2, 0, 1) for at in names]
            for variable, part in parts:
                _assign(variable, (((layer_index,), part.take(x).mT) for layer_index, x in enumerate(by_layer)))
        for variable, name, base in self._token_rows():
            _assign(variable, [((), read(f"{PREFIX}{name}{ROWS_SUFFIX}") - base)])

    def _module(self, name: str) -> str:
        is_inside = self.is_wrapped and not re.search(VISION_TENSORS, name)
        return name.replace("model.", f"model.{self.family.text_module}.", 1) if is_inside else name

    def _dense(self) -> Iterator[tuple[nnx.Variable, dict[Any, Part]]]:
        for path, layers, variable in self.model.parameters(nnx.LoRAParam):
            if ".kernel_lora_" in path:
                yield variable, stored_parts(self.model.spec, self.family, path, layers, variable)

    def _expert_adapters(self) -> Iterator[tuple[str, range, nnx.Variable]]:
        for path, layers, variable in self.model.parameters(nnx.LoRAParam):
            for projection, (first, *_) in EXPERT_PROJECTIONS.items():
                if layers and path == f"mlp.{first}_lora_a":
                    yield projection, layers, variable

    def _experts(self) -> Iterator[tuple[list[str], nnx.Variable, list[tuple[nnx.Variable, Part]]]]:
        """Each expert adapter's peft name in each layer, its A matrix, and its B matrices with their slices."""
        variables = self.model.variables()
        for projection, layers, a in self._expert_adapters():
            # peft wraps the module once for each parameter, so the first one's adapter ends up inside the second's.
            is_nested = projection == "gate_up_proj" and ("mlp.down_lora_a", layers) in variables
            inner = "base_layer." if is_nested else ""
            names = [f"{PREFIX}{self._module(self._experts_module().format(layer))}.{inner}" for layer in layers]
            table, parts = {**self.family.weights, **self.family.other_experts}, []
            for name in EXPERT_PROJECTIONS[projection]:
                entry = table[f"mlp.{name}"]
                rows = entry.rows if isinstance(entry, Part) else None
                rows = rows(self.model.spec.layers[layers[0]]) if callable(rows) else rows
                parts.append((variables[f"mlp.{name}_lora_b", layers], Part(name, rows, axis=1)))
            yield names, a, parts

    def _experts_module(self) -> str:
        if not self.family.peft_experts:
            raise UserError("peft has no adapters for this family's experts. Export the run merged.")
        return self.family.peft_experts

    def _token_rows(self) -> Iterator[tuple[nnx.Variable, str, np.ndarray]]:
        """Each table's trained rows, its module's name, and the base model's rows. peft stores their sum."""
        for path, _, variable in self.model.parameters(TokenRows):
            table = _read(getattr(self.model, path.removesuffix("_rows")))
            yield variable, self._table_module(path), table[list(self.model.token_rows)].astype(np.float32)

    def _table_module(self, rows_path: str) -> str:
        return self._module(str(self.family.weights[rows_path.removesuffix("_rows")]).removesuffix(".weight"))


def _read(variable: nnx.Variable, *index: int) -> np.ndarray:
    return variable.get_raw_value()[index]


def _assign(variable: nnx.Variable, tensors: Iterable[tuple[Index, np.ndarray]]) -> None:
    """Sets a variable from the tensors that it stacks."""
    values = np.empty(variable.shape, variable.dtype)
    for index, tensor in tensors:
        if tensor.shape != values[index].shape:
            raise ValueError(f"a tensor has shape {tensor.shape}, where {values[index].shape} is needed.")
        values[index] = tensor
    variable.set_raw_value(LazyArray.of(values))
