"""Tiny models that see, images for them, and transformers' own reading of a conversation with images."""

import base64
import functools
import io
import json

import numpy as np
import PIL.Image
import torch
import transformers
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from tests import tiny

FAMILIES = ("idefics3", "gemma3", "qwen3_5")
SIGLIP = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
SIGLIP |= {"image_size": 24, "patch_size": 4}
QWEN = {"depth": 2, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 32}
QWEN |= {"patch_size": 4, "num_position_embeddings": 25}
# Twelve frequencies, of which height and width run out of their shares before time does.
MROPE = {"rope_type": "default", "rope_theta": 50.0, "partial_rotary_factor": 0.75, "mrope_section": [6, 4, 2]}
TILE_NAMES = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
TOKENS = {
    "idefics3": ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *TILE_NAMES],
    "gemma3": ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
    "qwen3_5": ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"],
}
PLACEHOLDERS = {
    "idefics3": "<image>",
    "gemma3": "<start_of_image>",
    "qwen3_5": "<|vision_start|><|image_pad|><|vision_end|>",
}


def template(family):
    """As SmolVLM's was published, that of `idefics3` takes nothing but typed parts."""
    parts = "{% for x in m.content %}{{ 'IMAGE' if x.type == 'image' else x.text }}{% endfor %}"
    either = "{% if m.content is string %}{{ m.content }}{% else %}" + parts + "{% endif %}"
    content = (parts if family == "idefics3" else either).replace("IMAGE", PLACEHOLDERS[family])
    return tiny.TEMPLATE.replace("{{ m.content }}", content)


def save_model(family, folder):
    tokenizer = tiny.make_tokenizer(TOKENS[family], template(family))
    soft, start, end = tokenizer.convert_tokens_to_ids(TOKENS[family][:3])
    if family == "idefics3":
        text, keys = {"model_type": "llama"}, {"vision_config": SIGLIP, "image_token_id": soft, "pad_token_id": 2}
        processor = Idefics3ImageProcessorPil(size={"longest_edge": 72}, max_image_size={"longest_edge": 24})
    elif family == "gemma3":
        text = tiny.FAMILIES["gemma3_text"]  # Its window is shorter than an image.
        keys = {"vision_config": SIGLIP | {"vision_use_head": False}, "mm_tokens_per_image": 9}
        keys |= {"image_token_index": soft, "boi_token_index": start, "eoi_token_index": end}
        processor = Gemma3ImageProcessorPil(size={"height": 24, "width": 24})
    else:
        text = tiny.QWEN3_5 | {"head_dim": 32, "rope_parameters": dict(MROPE)}
        keys = {
            "vision_config": QWEN,
            "image_token_id": soft,
            "vision_start_token_id": start,
            "vision_end_token_id": end,
        }
        processor = Qwen2VLImageProcessorPil(size={"shortest_edge": 256, "longest_edge": 1600}, patch_size=4)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, text_config=tiny.SHAPE | text, **keys)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            tensor.copy_(torch.randn_like(tensor) * 0.2 + (tensor if "norm" in name else 0))
    for part in (model, tokenizer, processor):
        part.save_pretrained(folder)
    return folder


def picture(seed, size=(30, 20)):
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8))


def encoded(image, format="PNG", **options):
    output = io.BytesIO()
    image.save(output, format, **options)
    return output.getvalue()


def data_url(image):
    return f"data:image/png;base64,{base64.b64encode(encoded(image)).decode()}"


def turn(role, *parts):
    """Each part is a text or a PIL image."""
    typed = [{"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": x} for x in parts]
    return {"role": role, "content": typed}


def conversations():
    """Two questions to one image, the same question to another, two images in a turn, a later one, and only text."""
    wide, tall, square = picture(0, (60, 30)), picture(1, (18, 50)), picture(2, (20, 20))
    return [
        [turn("user", wide, "the cat"), turn("assistant", "sees a dog")],
        [turn("user", wide, "the old river"), turn("assistant", "and then")],
        [turn("user", picture(3, (60, 30)), "the cat"), turn("assistant", "eats")],
        [turn("user", "a bird", tall, " and ", square), turn("assistant", "small green stone")],
        [turn("user", "why"), turn("assistant", "a"), turn("user", square, "then"), turn("assistant", "old dog")],
        [turn("user", "the cat"), turn("assistant", "likes the river")],
    ]


def write_chats(folder, chats):
    """A JSONL file whose images lie beside it."""
    names = (f"{number}.png" for number in range(1000))

    def save(image):
        image.save(folder / (name := next(names)))
        return name

    (folder / "chats.jsonl").write_text("".join(json.dumps({"messages": x}, default=save) + "\n" for x in chats))
    return folder / "chats.jsonl"


class Reference:
    """transformers' model and processor from a folder."""

    def __init__(self, folder, model=None):
        self.folder, self._model = folder, model
        self.family = (
            json.loads((folder / "config.json").read_text())["model_type"] if model is None else model.config.model_type
        )
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        kinds = dict(
            zip(FAMILIES, (Idefics3ImageProcessorPil, Gemma3ImageProcessorPil, Qwen2VLImageProcessorPil), strict=True)
        )
        self.images = kinds[self.family].from_pretrained(folder)

    @functools.cached_property
    def model(self):
        return self._model or load(self.folder)

    def inputs(self, messages, prompt=False):
        text = self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=prompt)
        images = [part["image"] for message in messages for part in message["content"] if part["type"] == "image"]
        options = {"add_special_tokens": False, "return_tensors": "pt"}
        if not images:
            return {"input_ids": self.tokenizer(text, **options)["input_ids"]}
        if self.family == "idefics3":
            return dict(transformers.Idefics3Processor(self.images, self.tokenizer, 9)([images], text, **options))
        if self.family == "gemma3":
            self.tokenizer._set_model_specific_special_tokens(
                dict(zip(("image_token", "boi_token", "eoi_token"), TOKENS["gemma3"], strict=True))
            )
            return dict(transformers.Gemma3Processor(self.images, self.tokenizer, None, 9)([images], text, **options))
        # Qwen's whole processor needs torchvision. All that it does to the text is to repeat the soft token.
        found, soft = self.images(images, return_tensors="pt"), TOKENS["qwen3_5"][0]
        first, *others = text.split(soft)
        counts = found["image_grid_thw"].prod(dim=1) // 4
        ids = self.tokenizer(
            first + "".join(soft * int(n) + x for n, x in zip(counts, others, strict=True)), **options
        )["input_ids"]
        return {
            **found,
            "input_ids": ids,
            "mm_token_type_ids": (ids == self.tokenizer.convert_tokens_to_ids(soft)).int(),
        }

    def mean_loss(self, chats):
        losses = []
        for messages in chats:
            inputs = self.inputs(messages)
            ids, logits = inputs["input_ids"][0], self.model(**inputs, use_cache=False).logits[0]
            for index in (index for index, message in enumerate(messages) if message["role"] == "assistant"):
                start = self.inputs(messages[:index], prompt=True)["input_ids"].shape[1]
                end = start + ids[start:].tolist().index(self.tokenizer.eos_token_id) + 1
                losses.append(
                    torch.nn.functional.cross_entropy(logits[start - 1 : end - 1], ids[start:end], reduction="none")
                )
        return torch.cat(losses).mean()

    @torch.no_grad()
    def reply(self, messages, count):
        """Greedy, with each token's log-probability."""
        inputs = self.inputs(messages, prompt=True)
        options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True, "eos_token_id": 2}
        self.model.model.rope_deltas = None
        found = self.model.generate(**inputs, max_new_tokens=count, **options)
        ids = found.sequences[0, inputs["input_ids"].shape[1] :].tolist()
        return [
            logits[0].log_softmax(0)[token].item()
            for logits, token in zip(found.logits, ids, strict=True)
            if token != 2
        ]


def load(folder):
    auto = transformers.AutoModelForImageTextToText
    return auto.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def is_in_tower(name):
    return not any(part in name for part in ("language_model", "text_model", "lm_head"))
