"""`trainable_parameters_mask`: training only the tensors whose names match."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from flax import nnx

from sft.errors import UserError
from sft.models.decoder import Decoder
from sft.models.families.common import Family
from sft.models.lora import MAXTEXT_NAMES
from sft.models.spec import ModelSpec
from sft.models.weights import stored_parts

MAXTEXT_TABLES = {"embedding": "token_embedder/embedding", "lm_head": "decoder/logits_dense/kernel"}
MAXTEXT_TABLES["final_norm.scale"] = "decoder/decoder_norm/scale"


@dataclass(frozen=True)
class Paths:
    """An NNX filter for these paths of a decoder, also inside a wrapper that holds it as `base`."""

    paths: frozenset[str]

    def __call__(self, path: tuple[Any, ...], variable: Any) -> bool:
        return ".".join(map(str, path)).removeprefix("base.") in self.paths


def masked_model(spec: ModelSpec, family: Family, patterns: Sequence[str]) -> tuple[ModelSpec, Paths]:
    """A spec in which layers that train different tensors are not stacked, and the filter of what trains in it."""
    try:
        matched = {re.compile(pattern): False for pattern in patterns}
    except re.error as error:
        raise UserError(f"trainable_parameters_mask: bad regular expression {error.pattern!r}: {error}.") from error
    chosen: dict[int | None, set[str]] = {}
    for path, layers, variable in Decoder(spec).parameters(nnx.Param):
        module, _, leaf = path.replace(".", "/").rpartition("/")
        maxtext = (
            f"decoder/layers/{MAXTEXT_NAMES.get(module, module)}/{leaf}" if layers else MAXTEXT_TABLES.get(path, "")
        )
        parts = stored_parts(spec, family, path, layers, variable)
        if not layers and len({any(x.search(part.name) for x in matched) for part in parts.values()}) > 1:
            raise UserError(
                f"trainable_parameters_mask matches {next(iter(parts.values())).name} in only some layers of the "
                "vision tower, which train alike. Match it in all of them or in none."
            )
        for index, part in parts.items():
            for pattern in [x for x in matched if x.search(part.name) or x.search(maxtext)]:
                matched[pattern] = True
                chosen.setdefault(layers[index[0]] if layers else None, set()).add(path)
    if unmatched := [pattern.pattern for pattern, is_matched in matched.items() if not is_matched]:
        raise UserError(
            f"trainable_parameters_mask: {unmatched[0]} matches no tensor. Their names are those of the model's files, "
            "such as model.layers.0.self_attn.q_proj.weight."
        )
    spec = replace(
        spec, layers=tuple(replace(x, trained=frozenset(chosen.get(n, ()))) for n, x in enumerate(spec.layers))
    )
    inside = {
        f"groups.{number}.layers.{slot}.{path}"
        for number, group in enumerate(spec.groups)
        for slot, layer in enumerate(group.pattern)
        for path in layer.trained or ()
    }
    return spec, Paths(frozenset(inside | chosen.get(None, set())))
