"""Images in the data: every way to give one, what a person sees in it, and how it becomes tokens."""

import base64
import io
import json
import struct
import zlib

import datasets
import numpy as np
import pandas as pd
import PIL.Image
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sft
from sft.data import cache
from sft.data.files.images import ImageReader
from sft.errors import UserError
from sft.rendering import images as rendering
from sft.rendering.images import FIRST_TILE_ID, shown_images, tiles_in
from sft.rendering.tokenizer import load_renderer
from sft.setup.settings import for_training
from tests import vision

IMAGE, OTHER = vision.picture(0), vision.picture(1)
PNG, URL = vision.encoded(IMAGE), vision.data_url(IMAGE)
BASE64 = base64.b64encode(PNG).decode()


@pytest.fixture
def see(read, seeing_model, tmp_path):
    """The training examples of some rows in memory, or of a file that lies beside a.png and b.png."""
    IMAGE.save(tmp_path / "a.png")
    OTHER.save(tmp_path / "b.png")

    def run(rows, name="rows.jsonl", family="gemma3", **keys):
        keys |= {"model": seeing_model(family)}
        if name is None:
            return read(objects={"train_file": rows}, **keys | {"train_file": "given"})
        return read(name, rows if isinstance(rows, str) else "".join(json.dumps(row) + "\n" for row in rows), **keys)

    return run


def tokens(data):
    return [data.train.examples.encoded(number).tolist() for number in range(len(data.train.examples))]


def chat(*parts, **columns):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"messages": [{"role": "user", "content": content}, {"role": "assistant", "content": "a cat"}], **columns}


def asked(**columns):
    return {"question": "why", "answer": "a cat", **columns}


IN_A_FILE = [
    asked(image="a.png"),
    asked(images=["a.png"], image_url="https://example.com/a.png"),
    asked(file_name="./a.png"),
    asked(image=URL),
    asked(image=BASE64),
    asked(image={"bytes": None, "path": "a.png"}),
    asked(Images='["a.png"]', question="<image>why"),
    {"image": "a.png", "conversations": [{"from": "human", "value": "<image>why"}, {"from": "gpt", "value": "a cat"}]},
    {"messages": [{"role": "user", "content": "why", "images": [BASE64]}, {"role": "assistant", "content": "a cat"}]},
    chat({"type": "image", "text": None}, "why", images=["a.png"]),
    chat({"type": "image", "image": "a.png"}, "why", image="a.png"),
    chat({"type": "image", "path": "a.png"}, "why"),
    chat({"type": "image_url", "image_url": {"url": URL, "detail": "high"}}, "why"),
    chat({"type": "input_image", "image_url": URL}, "why"),
    chat({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BASE64}}, "why"),
    chat({"inline_data": {"mime_type": "image/png", "data": BASE64}}, "why"),
]


def test_every_way_to_give_an_image_gives_the_same_tokens(see, tmp_path):
    (expected,) = tokens(see([asked(image=IMAGE)], None))
    assert sum(token >= FIRST_TILE_ID for token in expected) == 9
    assert tokens(see(IN_A_FILE)) == [expected] * len(IN_A_FILE)
    dataset = datasets.Dataset.from_list([asked(image=IMAGE)])
    dataset.to_parquet(tmp_path / "rows.parquet")
    rows = [asked(image=PNG), asked(image=tmp_path / "a.png"), chat({"type": "image", "image": IMAGE}, "why")]
    assert tokens(see(rows, None)) == [expected] * 3
    for data in (dataset, pd.DataFrame([asked(image=PNG)]), pd.read_parquet(tmp_path / "rows.parquet")):
        assert tokens(see(data, None)) == [expected]
    for text, keys in [
        ("image;question;answer\r\n.\\a.png;why;a cat\r\n", {}),
        ("scan,q,r\na.png,why,a cat\n", {"train_image_column": "scan", "train_data_columns": "q,r"}),
        ("image,q,r\na.png,why,a cat\n", {"train_data_columns": "q,r"}),
        ("image,label\na.png,a cat\n", {"prompt_template": "{image}why"}),
    ]:
        assert tokens(see(text, "rows.csv", **keys)) == [expected], text
    assert tokens(see([asked(image=OTHER)], None)) != [expected]


def test_an_image_and_its_label_need_no_prompt(see, read, seeing_model, tmp_path):
    for path, image in [("train/cat/test1.png", IMAGE), ("train/train/2.png", OTHER), ("val/cat/3.PNG", OTHER)]:
        (tmp_path / "set" / path).parent.mkdir(parents=True, exist_ok=True)
        image.save(tmp_path / "set" / path)
    rows = [{"prompt": "<image>", "completion": label, "image": x} for label, x in [("cat", IMAGE), ("train", OTHER)]]
    expected, from_folders = tokens(see(rows, None)), read("set", model=seeing_model("gemma3"))
    assert tokens(from_folders) == expected and len(from_folders.eval.examples) == 1
    for header in ("image,label", "path,class", "file_name,text", "img,caption", "image,digit"):
        assert tokens(see(f"{header}\na.png,cat\nb.png,train\n", "rows.csv")) == expected, header


def test_the_images_can_be_left_out(see):
    assert tokens(see([asked(image="gone.png")], train_image_column="none")) == tokens(see([asked()]))


def huge_png():
    """Only a header, which claims 10,000 x 8,500 pixels."""
    header = b"IHDR" + struct.pack(">IIBBBBB", 10_000, 8_500, 8, 0, 0, 0, 0)
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (asked(image="gone.png"), "gone.png is missing"),
        (asked(image="cut.png"), "cut.png is damaged"),
        (asked(image="rows.jsonl"), "none of the formats"),
        (asked(image="huge.png"), "huge.png has over 80,000,000 pixels"),
        (asked(image="https://example.com/a.png"), "is an address, and none is fetched"),
        (asked(image=7), "must be a path"),
        (asked(image="", question="<image>why"), "the row gives no image"),
        (asked(images=["a.png", "b.png"], question="<image>why"), "a place for 1 image.s., but the row gives 2"),
        (asked(image="a.png", question="<image_soft_token>"), "spells out <image_soft_token>"),
        (chat({"type": "image"}, "why"), "the row gives 0"),
        (
            {"prompt": "why", "completion": [vision.turn("assistant", "a", None) | {"images": ["a.png"]}]},
            "writes only text",
        ),
    ],
)
def test_a_bad_image_is_named_by_its_line(see, tmp_path, row, message):
    (tmp_path / "cut.png").write_bytes(PNG[: len(PNG) // 2])
    (tmp_path / "huge.png").write_bytes(huge_png())
    with pytest.raises(UserError, match=f"rows.jsonl:2: .*{message}"):
        see([asked(), row])
    assert see([asked(), row], skip_bad_rows=True).train.audit.counts["bad"] == 1


def test_a_dataset_does_not_fetch_its_addresses(see):
    rows = datasets.Dataset.from_list([asked(image="http://127.0.0.1/a.png")]).cast_column("image", datasets.Image())
    with pytest.raises(UserError, match=r"train_file:1: .* none is fetched"):
        see(rows, None)


def turned():
    exif = PIL.Image.Exif()
    exif[0x0112] = 6  # The camera was held on its side.
    return vision.encoded(IMAGE.transpose(PIL.Image.Transpose.ROTATE_90), exif=exif)


def clear_palette():
    image = PIL.Image.new("P", (2, 2), 0)
    image.putpalette([0, 0, 0])
    return vision.encoded(image, transparency=0)


def flat(mode, colour, *format, **options):
    return vision.encoded(PIL.Image.new(mode, (2, 2), colour), *format, **options)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (turned(), np.asarray(IMAGE)),
        (flat("RGBA", (0, 0, 0, 0)), 255),
        (flat("RGBA", (255, 0, 0, 128)), [255, 127, 127]),
        (flat("LA", (0, 0)), 255),
        (clear_palette(), 255),
        (flat("L", 90), 90),
        (flat("1", 1), 255),
        (flat("I;16", 32896), 128),
        (flat("F", 0.2, "TIFF"), 51),
        (flat("CMYK", (0, 255, 255, 0), "JPEG", quality=100), [255, 0, 0]),
    ],
    ids=lambda value: "",
)
def test_an_image_comes_out_as_a_person_sees_it(content, expected):
    for given_as in (content, PIL.Image.open(io.BytesIO(content))):
        image = ImageReader().read(given_as, None).open()
        assert image.mode == "RGB"
        np.testing.assert_allclose(np.asarray(image), np.broadcast_to(expected, np.shape(image)), atol=1)


def test_a_file_that_changes_is_noticed(see, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "SMALLEST_CACHED_BYTES", 0)
    monkeypatch.setattr("sft.data.files.images.SMALLEST_REMEMBERED_BYTES", 0)
    first, again = (see([asked(image="a.png")], data_cache_dir=tmp_path / "cache") for _ in range(2))
    OTHER.save(tmp_path / "a.png")
    assert tokens(first) == tokens(again) != tokens(see([asked(image="a.png")], data_cache_dir=tmp_path / "cache"))
    with pytest.raises(UserError, match=r"a\.png has changed"):
        first.train.examples.used_tiles()[0].image.open()


def questions(images, count):
    return [asked(image=vision.picture(seed), question=f"why {n}") for n in range(count) for seed in range(images)]


def digests(examples, numbers):
    return [shown_images(examples.encoded(number), examples.tiles)[0].digest for number in numbers]


def test_images_whose_ids_collide_stay_apart(see, monkeypatch):
    monkeypatch.setattr(rendering, "TILE_IDS", 8)
    examples = (data := see(questions(8, 1), None)).train.examples
    assert len(set(digests(examples, range(8)))) == len(set(map(tuple, tokens(data)))) == 8
    assert not data.warnings


def test_the_questions_about_an_image_stay_together_in_rows_and_on_one_side(see):
    data = see(questions(20, 4), None, eval_holdout_fraction=0.3, max_target_length=256)
    train, eval = (set(digests(x.examples, range(len(x.examples)))) for x in data.splits)
    assert train and eval and not train & eval and len(train | eval) == 20
    rows = data.train.rows
    computed = sum(len(set(digests(data.train.examples, rows[row]))) for row in range(len(rows)))
    assert sorted(rows.examples) == list(range(4 * len(train))) and computed <= len(train) + 2 * len(rows)


@pytest.mark.parametrize("learns_all", [False, True])
def test_no_cut_falls_inside_an_image(see, learns_all):
    turns = [*chat("why")["messages"], *chat({"type": "image"}, "why")["messages"]]
    rows = [{"messages": turns, "image": "a.png"}, asked(question="why why <image>", image="a.png"), asked()]
    for length in range(16, 70, 13):
        keys = {"max_target_length": length, "sft_train_on_completion_only": not learns_all, "max_image_size": 48}
        examples = see(rows, family="idefics3", **keys).train.examples
        for ids, mask in map(examples.__getitem__, range(len(examples))):
            assert (ids >= FIRST_TILE_ID).sum() in (0, 5 * 9) and not mask[ids >= FIRST_TILE_ID].any()


@pytest.mark.parametrize(("sides", "expected"), [([10, 20], 24), ([20, 200], 24), ([50, 60], 48), ([200], 72)])
def test_small_images_are_not_enlarged_into_tiles(see, sides, expected):
    data = see([asked(image=vision.picture(0, (side, side))) for side in sides], None, "idefics3")
    assert data.max_image_size == expected
    assert len(list(tiles_in(tokens(data)[0], data.train.examples.tiles))) == {24: 1, 48: 5, 72: 10}[expected]


@pytest.fixture(scope="module", params=vision.FAMILIES)
def processors(request, seeing_model):
    folder = seeing_model(request.param)
    return load_renderer(for_training({"model": folder}).config), vision.Reference(folder)


@given(st.integers(1, 120), st.integers(1, 120))
def test_tokens_and_pixels_are_those_of_transformers(processors, width, height):
    (renderer, theirs), image, tiles = processors, vision.picture(0, (width, height)), {}
    message = {"role": "user", "content": f"a{rendering.IMAGE_SLOT}b", "images": [ImageReader().read(image, None)]}
    ids, processor = np.array(renderer.prompt_ids([message], tiles=tiles)), renderer.processor()
    expected = theirs.inputs([vision.turn("user", "a", image, "b")], prompt=True)
    assert np.where(ids >= FIRST_TILE_ID, processor.soft_token, ids).tolist() == expected["input_ids"][0].tolist()
    pixels = expected["pixel_values"].numpy()
    if theirs.family == "qwen3_5":
        pixels = pixels.reshape(-1, 3, 2, 16)[:, :, 0]
    else:
        pixels = pixels.reshape(-1, 3, 3, 2, 4, 3, 2, 4).transpose(0, 2, 5, 3, 6, 1, 4, 7)
    ours = np.concatenate([tile.pixels() for _, tile in tiles_in(ids, tiles)])
    np.testing.assert_allclose(ours.ravel(), pixels.ravel(), atol=1e-5)


def test_a_template_that_takes_only_text_gets_images_and_is_exported_to_take_parts(seeing_model):
    keys = {"model": seeing_model("qwen3_5"), "chat_template_path": "plain", "system_prompt": "the river"}
    renderer = load_renderer(for_training(keys).config)
    message = {"role": "user", "content": f"a{rendering.IMAGE_SLOT}b", "images": [ImageReader().read(IMAGE, None)]}
    options = {"chat_template": renderer.served_template(True), "tokenize": False, "add_generation_prompt": True}
    served = renderer.tokenizer.apply_chat_template([vision.turn("user", "a", IMAGE, "b")], **options)
    assert served == renderer.prompt([message]) and vision.PLACEHOLDERS["qwen3_5"] in served


def test_the_preview_shows_the_images(seeing_model):
    preview = sft.preview_data(seeing_model("gemma3"), [{"messages": x} for x in vision.conversations()], examples=4)
    assert preview._repr_html_().count('<img src="data:image/jpeg;base64,') == 5
    assert "image from Python: 18 x 50 pixels" in repr(preview) and "4 different image(s)" in repr(preview)
    expected = vision.Reference(seeing_model("gemma3")).inputs(vision.conversations()[3])["input_ids"][0]
    assert preview[3]["input_ids"] == expected.tolist() and len(preview[3]["images"]) == 2
