"""Generating from images, against transformers."""

import csv
import functools

import jax
import pytest
from fastapi.testclient import TestClient

import sft
from sft.inference.sampling import Sampling
from sft.inference.sequence import Request, TokenSequence
from sft.inference.server.address import Address
from sft.inference.server.app import Service
from sft.rendering.images import FIRST_TILE_ID, ImageFile, Tile
from tests import tiny, vision

PROMPTS = [chat[:-1] for chat in vision.conversations()]
TOKENS = 4


@pytest.fixture(scope="module")
def loaded(seeing_model):
    @functools.cache
    def load(family, devices=1):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(jax, "devices", functools.partial(list, jax.devices()[:devices]))
            return sft.load(seeing_model(family))

    return load


def logprobs(entries):
    return [entry["logprob"] for entry in entries]


CASES = {f"{family} on {devices}": (family, devices) for family in vision.FAMILIES for devices in (1, 4)}


@pytest.mark.parametrize("case", tiny.in_ci(CASES, "gemma3 on 1", "qwen3_5 on 1"))
def test_replies_are_those_of_transformers(loaded, seeing_model, monkeypatch, case):
    """Prefill takes 16 tokens at a time, so its chunks would end inside images."""
    model, theirs = loaded(*CASES[case]), vision.Reference(seeing_model(CASES[case][0]))
    monkeypatch.setattr(model._model.engine._sizes, "width", lambda *_: 16)
    for reply, prompt in zip(model.generate(PROMPTS, max_new_tokens=TOKENS, logprobs=True), PROMPTS, strict=True):
        assert logprobs(reply.logprobs) == pytest.approx(theirs.reply(prompt, TOKENS), abs=2e-4)


def test_equal_ids_of_different_images_share_no_cache():
    def sequence(digest):
        tile = Tile(ImageFile(digest, (8, 8), "", None), 0, 1, 2, None)
        return TokenSequence(
            Request(0, [5, FIRST_TILE_ID, FIRST_TILE_ID, 6, 7], Sampling(1), tiles={FIRST_TILE_ID: tile})
        )

    assert sequence("a").common_length(sequence("a")) == 4
    assert sequence("a").common_length(sequence("b")) == 1


def test_predict_reads_paths_beside_its_file_and_a_folder_of_images(loaded, tmp_path):
    model, images = loaded("gemma3"), [vision.picture(seed) for seed in range(6)]
    (tmp_path / "images").mkdir()
    for number, image in enumerate(images):
        image.save(tmp_path / f"images/{number}.png")
    (tmp_path / "rows.csv").write_text("file_name,question\n" + "".join(f"images/{n}.png,why\n" for n in range(6)))
    for source, text in [("rows.csv", ["why"]), ("images", [])]:
        expected = model.generate([[vision.turn("user", image, *text)] for image in images], max_new_tokens=TOKENS)
        assert len(set(expected)) > 1
        model.predict(tmp_path / source, tmp_path / "answers.csv", max_new_tokens=TOKENS, overwrite=True)
        with (tmp_path / "answers.csv").open(newline="", encoding="utf-8-sig") as file:
            assert [row["prediction"].strip() for row in csv.DictReader(file)] == [x.strip() for x in expected]


def test_the_server_takes_data_urls_and_nothing_else(loaded, seeing_model, tmp_path):
    model, theirs = loaded("gemma3")._model, vision.Reference(seeing_model("gemma3"))
    vision.picture(0).save(tmp_path / "own.png")

    def ask(url):
        content = [{"type": "image_url", "image_url": {"url": url, "detail": "low"}}, {"type": "text", "text": "why"}]
        body = {"messages": [{"role": "user", "content": content}], "max_tokens": TOKENS, "logprobs": True}
        return client.post("/v1/chat/completions", json=body)

    with TestClient(Service(model, Address("127.0.0.1", 0)).app(), base_url="http://127.0.0.1") as client:
        cached = []
        for image in map(vision.picture, (0, 1, 1)):
            answer = ask(vision.data_url(image)).json()
            expected = theirs.reply([vision.turn("user", image, "why")], TOKENS)
            assert logprobs(answer["choices"][0]["logprobs"]["content"]) == pytest.approx(expected, abs=2e-4)
            cached.append(answer["usage"]["prompt_tokens_details"]["cached_tokens"])
        assert cached[2] >= cached[1] + 9
        for url in (str(tmp_path / "own.png"), (tmp_path / "own.png").as_uri(), "http://127.0.0.1/own.png"):
            assert (refused := ask(url)).status_code == 400 and "data URL" in refused.text
