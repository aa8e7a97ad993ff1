"""From a model's name to a decoder with its weights on the devices."""

import copy
import gc
import logging
from dataclasses import replace
from typing import Any

import jax

from sft.config.presets import find_preset
from sft.config.schema import ModelKeys
from sft.errors import UserError
from sft.hf.adapter import Adapter
from sft.hf.changes import common_name, read_changes
from sft.hf.hub import Repository, known_config
from sft.hf.processors import SEEING_MODELS
from sft.hf.tensors import TensorFiles
from sft.models import lora, quantized
from sft.models.basic import Linear
from sft.models.decoder import Decoder
from sft.models.families import TOWERS, read_architecture, text_config, text_only_config
from sft.models.layer import Layer
from sft.models.merging import TABLES, adapted_vocab_size, merge_into
from sft.models.peft_format import PeftFormat
from sft.models.spec import ModelSpec
from sft.models.weights import attach_weights, place_weights
from sft.rendering.tokenizer import load_tokenizer
from sft.setup import maxtext
from sft.setup.run_spec import BaseModel, ModelOptions
from sft.sharding import Layout, logical_axes

log = logging.getLogger(__name__)


def known_base(keys: ModelKeys) -> BaseModel:
    """The architecture, without weights. A preset's is known offline; a Hub model's takes its `config.json`."""
    base = _read_config(keys, known_config(keys))
    is_still_unknown = find_preset(keys.model) and keys.weights == "pretrained"  # A preset has only its text model.
    return base if keys.freeze_vision_encoder_params or is_still_unknown else with_tower(base, keys)


def check_checkpoint(keys: ModelKeys, base: BaseModel) -> None:
    """Refuses a `load_parameters_path` that does not fit `base`, from `known_base`. Loads no weights."""
    maxtext.open_checkpoint(keys, base, known_config(keys))


def download_base(keys: ModelKeys) -> BaseModel:
    """The published config and weights. A config that we cannot follow is refused before the weights are fetched."""
    if (preset := find_preset(keys.model)) and preset.repo is None:
        raise UserError(f"model={keys.model} is a shape with no trained weights. Add weights=random.")
    repository = Repository.of_model(keys)
    base = _read_config(keys, published := repository.hf_config())
    files = maxtext.open_checkpoint(keys, base, published)
    if files is None:
        block = (base.published_config.get("quantization_config") or {}).get("weight_block_size")
        files = TensorFiles(repository.weight_files(), repository.setting, base.family.unused_tensors(base.spec), block)
    elif not files.others:
        base = replace(base, published_config=text_only_config(base.published_config))
    base = _tied_as_stored(replace(base, files=files), files)
    published_size = read_architecture(published, "")[1].vocab_size
    for name in [str(base.family.weights.get(table)) for table in TABLES]:
        if name in files.tensors and files.tensors[name].shape[0] == published_size:
            files.tensors[name] = files.resized(files.tensors[name], base.spec.vocab_size)
    if base.adapter and not keys.lora.enable_lora:
        merge_into(files, read_changes(base.adapter), base.family, base.spec, base.adapter.name)
        base = _tied_as_stored(base, files)
    if base.is_wrapped:
        log.info("%s is multimodal. A merged export keeps the parts that do not train.", repository.setting)
    base = replace(base, family=base.family.as_stored(files.tensors))
    return base if keys.freeze_vision_encoder_params else with_tower(base, keys)


def with_tower(base: BaseModel, keys: ModelKeys) -> BaseModel:
    """The same model, with its vision tower as a part of the decoder."""
    if isinstance(base.files, maxtext.MaxTextTensors) and not base.files.others:
        raise UserError(
            f"{base.files.where} holds no vision tower, so it cannot go with images. Gemma 3's is read from a "
            "checkpoint that MaxText wrote with use_multimodal=true."
        )
    if not (read_tower := TOWERS.get(base.published_config.get("model_type", ""))):
        raise UserError(f"freeze_vision_encoder_params=false is for {SEEING_MODELS}, and not for model={keys.model}.")
    tower = read_tower(base.published_config, base.spec.hidden_size, f"model={keys.model}")
    weights, files = tower.weights(), copy.copy(base.files)
    if files:
        names = {
            common_name(x.format(layer)): x.format(layer) for x in weights.values() for layer in range(tower.layers)
        }
        found = {names[common_name(name)]: x for name, x in files.others.items() if common_name(name) in names}
        files.tensors = files.tensors | found
        files.others = {name: x for name, x in files.others.items() if common_name(name) not in names}
    return replace(base, spec=replace(base.spec, tower=tower), family=base.family.with_tower(weights), files=files)


def _tied_as_stored(base: BaseModel, files: TensorFiles) -> BaseModel:
    """As in transformers, an output layer that differs from the embedding is used, whatever the config says."""
    head, embedding = (str(base.family.weights[name]) for name in ("lm_head", "embedding"))
    is_tied = base.spec.tied_embeddings
    if head not in files.tensors:
        is_tied = is_tied or base.is_wrapped  # The outer config and the text one may disagree.
    elif is_tied and embedding not in files.tensors:
        files.tensors[embedding] = replace(files.tensors.pop(head), key=embedding)
    elif is_tied and files.are_equal(head, embedding):
        del files.tensors[head]
    elif is_tied:
        log.info("The config ties %s to the embedding, but the two differ, so both are used.", head)
        is_tied = False
    return replace(base, spec=replace(base.spec, tied_embeddings=is_tied))


def build_model(spec: ModelSpec, options: ModelOptions) -> Decoder:
    """A decoder with shapes in place of weights."""

    def adapt(layer: Layer) -> Layer:
        return lora.adapt(layer, options.projections, options.lora) if options.projections else layer

    def adapt_tower(linear: Linear) -> None:
        linear.add_adapter(options.lora.lora_rank, options.lora.scale, options.lora.lora_dropout, options.lora.use_dora)

    model = Decoder(
        spec,
        dtype=options.dtype,
        cpu_matmul_dtype=options.cpu_matmul_dtype,
        remat_policy=options.remat_policy,
        use_ring_of_experts=options.use_ring_of_experts,
        kernel=options.kernel,
        adapt=adapt,
        trainable=options.trainable,
        token_rows=options.token_rows,
        adapt_tower=adapt_tower if options.projections else None,
    )
    for _, _, variable in model.base_parameters():
        # Vectors are too small to be worth rounding, and adapters stay in float32 beside a bfloat16 base.
        if sum(axis != "layers" for axis in logical_axes(variable)) > 1 and not quantized.is_quantized(variable):
            variable.set_raw_value(jax.ShapeDtypeStruct(variable.shape, options.weight_dtype))
    return model


def lazy_model(base: BaseModel, options: ModelOptions) -> Decoder:
    """The base model with a `LazyArray` for each value. New adapters do not change its output yet."""
    model = build_model(base.spec, options)
    attach_weights(model, base.family, base.files, base.seed)
    if base.adapter and options.lora.enable_lora:
        PeftFormat(model, base.family, is_wrapped=False).fill(base.adapter.files())
    return model


def load_model(base: BaseModel, options: ModelOptions, layout: Layout, frozen: dict[Any, Any] | None = None) -> Decoder:
    """The same on the devices. See `place_weights` for `frozen`."""
    gc.collect()  # An earlier model in this process may be held only by reference cycles.
    return place_weights(lazy_model(base, options), layout, frozen)


def _read_config(keys: ModelKeys, content: dict[str, Any]) -> BaseModel:
    family, spec = read_architecture(content, f"model={keys.model}")
    path = keys.lora.lora_restore_path
    adapter = Adapter.open("lora.lora_restore_path", path, keys.hf_access_token) if path else None
    new = load_tokenizer(keys).convert_tokens_to_ids(list(keys.add_tokens)) if keys.add_tokens else []
    size = spec.vocab_size
    if adapter and keys.lora.enable_lora:
        new = [*adapter.token_rows, *new]
    elif adapter:
        size = adapted_vocab_size(read_changes(adapter), family, size)
    new = tuple(dict.fromkeys(new))
    size = max(size, max(new, default=0) + 1)
    if size != spec.vocab_size:
        sizes = {"vocab_size": size} | ({"vocab_size_per_layer_input": size} if spec.per_layer else {})
        text, spec = text_config(content), replace(spec, vocab_size=size)
        content = content | (sizes if text is content else {"text_config": text | sizes})
    return BaseModel(content, family, spec, keys.init_weights_seed, new_tokens=new, adapter=adapter)
