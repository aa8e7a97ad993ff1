"""Loading a tokenizer and choosing its chat template."""

import functools
import json
import logging
from collections.abc import Sequence
from dataclasses import replace
from importlib import resources
from typing import Any

from sft.config import Config
from sft.config.schema import SHIPPED_TEMPLATE, ModelKeys
from sft.config.text import read_text
from sft.errors import UserError
from sft.hf.hub import TOKENIZER_FILES, Repository
from sft.hf.processors import load_processor
from sft.hf.processors.base import ImageProcessor, Size
from sft.process import torch_hidden
from sft.rendering.renderer import Renderer
from sft.rendering.template_text import with_defaults

log = logging.getLogger(__name__)


def load_renderer(config: Config, image_sizes: Sequence[Size] | None = None) -> Renderer:
    """The run's tokenizer, with `chat_template` set to the template that the run uses.

    An unset `max_image_size` is chosen for `image_sizes`. Without those, the model's own processor decides.
    """
    repository = Repository.of_tokenizer(config)
    tokenizer = load_tokenizer(config)
    if config.chat_template_path == SHIPPED_TEMPLATE:
        tokenizer.chat_template = plain_template()
    elif config.chat_template_path:
        tokenizer.chat_template = _read_template(config.chat_template_path)
    elif not tokenizer.chat_template and (path := repository.file("chat_template.json")):
        tokenizer.chat_template = _read_template(str(path))
    elif not tokenizer.chat_template:
        log.info("%s has no chat template, so it gets the plain User/Assistant format.", repository.setting)
        tokenizer.chat_template = plain_template()
    if variables := config.chat_template_kwargs:
        if unused := [name for name in variables if name not in str(tokenizer.chat_template)]:
            log.warning("chat_template_kwargs: the chat template does not use %s.", ", ".join(unused))
        tokenizer.chat_template = with_defaults(tokenizer.chat_template, variables)

    @functools.cache
    def processor() -> ImageProcessor | None:
        found = load_processor(config, tokenizer)
        if found is None or config.max_image_size or image_sizes is None:
            return found
        return replace(found, max_image_size=found.default_size(image_sizes))

    return Renderer(tokenizer, config.system_prompt, processor)


def plain_template() -> str:
    return (resources.files("sft.configs") / "plain_chat.jinja").read_text(encoding="utf-8")


def load_tokenizer(config: ModelKeys) -> Any:
    tokenizer = _read_tokenizer(Repository.of_tokenizer(config))
    tokenizer.add_tokens([token for token in config.add_tokens if token not in tokenizer.get_added_vocab()])
    return tokenizer


def adds_bos(tokenizer: Any) -> bool:
    return tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id


def _read_tokenizer(repository: Repository) -> Any:
    """Loads `tokenizer.json` as it is, since `AutoTokenizer` would rebuild the pre-tokenizer from a class name."""
    first = next(filter(None, map(repository.file, TOKENIZER_FILES)), None)
    if first is None:
        raise UserError(f"{repository.setting} has no tokenizer files. Set tokenizer_path to a Hub id or a folder.")

    def load(kind: str) -> Any:
        with torch_hidden():
            import transformers  # Takes seconds, so the check above comes first.

            loader = getattr(transformers, kind)
        options = {"revision": repository.revision, "token": repository.token, "trust_remote_code": False}
        try:
            return loader.from_pretrained(repository.location, **options)
        except Exception as error:  # For a damaged file, `tokenizers` raises a bare Exception.
            raise UserError(f"{repository.setting}: cannot load the tokenizer in {first.parent}: {error}") from error

    tokenizer = load("PreTrainedTokenizerFast" if first.name == "tokenizer.json" else "AutoTokenizer")
    if not tokenizer.is_fast:
        raise UserError(f"{repository.setting}: the tokenizer gives no offsets. Use one that has a tokenizer.json.")
    if not tokenizer.eos_token:
        # Older checkpoints leave their special tokens to the defaults of the tokenizer's class.
        defaults, vocabulary = load("AutoTokenizer").special_tokens_map, tokenizer.get_vocab()
        tokenizer.add_special_tokens({role: token for role, token in defaults.items() if str(token) in vocabulary})
    return tokenizer


def _read_template(path: str) -> Any:
    """A Jinja file, or a JSON one with the key `chat_template`, such as `tokenizer_config.json`."""
    text = read_text(path, encoding_key=None)
    if not (path.lower().endswith(".json") or "".join(text.split()).startswith('{"')):
        return text
    try:
        template = json.loads(text)["chat_template"]
        return {item["name"]: item["template"] for item in template} if isinstance(template, list) else template
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"chat_template_path={path} must be Jinja, or JSON with the key chat_template: {error}"
        ) from error
