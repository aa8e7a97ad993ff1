from types import SimpleNamespace

import pytest
from huggingface_hub import ModelCard

from sft.config import Config
from sft.exporters.card import model_card

LINES = [{"step": step, "eval/avg_loss": 2 - step / 2, "eval/exact_match": step / 4} for step in range(3)]


def card_for(base, method="all weights"):
    config = Config(model=str(base))
    exporter = SimpleNamespace(
        spec=SimpleNamespace(config=config),
        library="peft",
        served=True,
        python=lambda folder: [],
        commands=lambda place, name: [f"serve {base} {name}={place}"],
    )
    return ModelCard(model_card(exporter, method, 2, LINES, "tuned"))


def test_the_card_holds_the_users_text_as_it_is_and_no_path(tmp_path):
    base = tmp_path / "{{ 7 * 7 }}"
    base.mkdir()
    card = card_for(base, "LoRA of rank 8, by {% DPO")
    assert card.data.to_dict() == {"library_name": "peft", "pipeline_tag": "text-generation", "tags": ["sft"]}
    assert card.text.strip().split("\n\n") == [
        "# tuned",
        "{{ 7 * 7 }} (pretrained weights), fine-tuned with sft-jax for 2 steps: LoRA of rank 8, by {% DPO.",
        "- Eval loss at step 0: 2.0000, exact_match 0",
        "- Eval loss at step 2: 1.0000, exact_match 0.5",
        "To serve it, in its folder:",
        "```\nserve {{ 7 * 7 }} tuned=.\n```",
        "The base model's licence applies.",
    ]


@pytest.mark.parametrize(
    ("readme", "licence", "named"),
    [
        ("\ufeff---\r\nlicense: mit # A comment\r\n---\r\n", {"license": "mit"}, ", mit,"),
        ("---\nlicense:\n- mit\n- gemma\n---\n", {"license": ["mit", "gemma"]}, ", mit and gemma,"),
        (
            "---\nlicense: other\nlicense_name: 'own'\nlicense_link: >-\n  LICENSE\nmodel-index: [{}]\n---\n",
            {"license": "other", "license_name": "own", "license_link": "LICENSE"},
            ", own,",
        ),
        ("# No metadata\nlicense: mit\n", {}, ""),
        ("---\nlicense: [\n---\n", {}, ""),
    ],
)
def test_the_card_has_the_licence_of_the_base(tmp_path, readme, licence, named):
    (tmp_path / "README.md").write_bytes(readme.encode())
    card = card_for(tmp_path)
    assert {key: value for key, value in card.data.to_dict().items() if key.startswith("license")} == licence
    assert card.text.endswith(f"The base model's licence{named} applies.\n")
