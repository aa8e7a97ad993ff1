"""Training on images, against transformers and peft, and all that follows from the run."""

import json
import shutil

import jax
import peft
import pytest
import safetensors.torch
import torch

import sft
from tests import tiny, vision
from tests.conftest import reference_keys

CHATS = vision.conversations()
# All conversations fit in one update of this many tokens.
ONE_UPDATE = {"packing": True, "max_target_length": 384, "per_device_batch_size": 1, "steps": None, "num_epoch": 1}
MESHES = {
    "one device": {"devices": 1},
    "fsdp and tensor": {
        "devices": 4,
        "ici_tensor_parallelism": 2,
        "per_device_batch_size": 0.5,
        "max_target_length": 256,
    },
    "context": {"devices": 4, "ici_context_parallelism": 4, "per_device_batch_size": 0.25},
    "microbatches": {
        "devices": 1,
        "gradient_accumulation_steps": 3,
        "max_target_length": 128,
        "attention": "dot_product",
    },
}
CASES = [(family, mesh, is_frozen) for family in vision.FAMILIES for mesh in MESHES for is_frozen in (True, False)]
CASE_NAMES = {
    f"{family}, {mesh}, {'frozen' if is_frozen else 'trained'}": (family, mesh, is_frozen)
    for family, mesh, is_frozen in CASES
}


@pytest.fixture(scope="module")
def image_chats(tmp_path_factory):
    return vision.write_chats(tmp_path_factory.mktemp("images"), CHATS)


def image_keys(folder):
    """SmolVLM's widest images are then split into tiles."""
    return {"model": folder} | ({"max_image_size": 48} if "idefics3" in folder.name else {})


def reference(folder, model=None):
    found = vision.Reference(folder, model)
    if found.family == "idefics3" and folder.name.startswith("idefics3"):
        found.images.size = type(found.images.size)(longest_edge=48)
    return found


@pytest.mark.parametrize(
    "case", tiny.in_ci(CASE_NAMES, "gemma3, fsdp and tensor, trained", "qwen3_5, one device, trained")
)
def test_loss_and_gradient_norm_are_those_of_transformers(finetune, seeing_model, image_chats, case):
    family, mesh, is_frozen = CASE_NAMES[case]
    keys = ONE_UPDATE | MESHES[mesh] | image_keys(seeing_model(family)) | {"freeze_vision_encoder_params": is_frozen}
    (line,) = finetune(**keys, train_file=image_chats, eval_file=None).metrics
    theirs = reference(seeing_model(family))
    (loss := theirs.mean_loss(CHATS)).backward()
    named = theirs.model.named_parameters()
    norm = torch.nn.utils.get_total_norm([x.grad for name, x in named if not (is_frozen and vision.is_in_tower(name))])
    assert line["perf/examples"] == len(CHATS)
    assert (line["perf/computed_tokens"] < line["perf/tokens"]) == (family != "qwen3_5")
    assert [line["learning/loss"], line["learning/grad_norm"]] == pytest.approx([loss.item(), norm.item()], rel=1e-4)


@pytest.fixture(scope="module")
def tuned(seeing_model, image_chats, tmp_path_factory):
    """A LoRA run of SmolVLM's family, with its frozen tower."""
    keys = reference_keys(seeing_model("idefics3"), image_chats, image_chats, tmp_path_factory.mktemp("tuned"))
    keys |= ONE_UPDATE | image_keys(seeing_model("idefics3")) | {"lora": True, "steps": 2, "enable_checkpointing": True}
    keys |= {"eval_metrics": "exact_match", "eval_max_new_tokens": 2, "report_prompts": 2}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "devices", lambda devices=jax.devices()[:1]: devices)  # noqa: B008
        return sft.finetune(**keys)


def assert_exports_score_as_the_run(run, base, folder):
    loss = pytest.approx(tiny.column(run, "eval/avg_loss")[-1], rel=1e-4)
    run.export(folder / "merged")
    assert vision.Reference(folder / "merged").mean_loss(CHATS).item() == loss
    if json.loads((run.path / "manifest.json").read_text())["model"]["enable_lora"]:
        run.export(folder / "adapter", merge=False)
        model = peft.PeftModel.from_pretrained(vision.load(base), folder / "adapter")
        assert vision.Reference(folder / "adapter", model).mean_loss(CHATS).item() == loss


def test_a_frozen_towers_run_scores_and_exports_as_in_transformers(tuned, seeing_model, tmp_path, use_devices):
    use_devices(1)
    before, after = tiny.column(tuned, "eval/avg_loss")[0], tiny.column(tuned, "eval/avg_loss")[-1]
    assert before == pytest.approx(reference(seeing_model("idefics3")).mean_loss(CHATS).item(), rel=1e-4)
    assert after < before
    assert_exports_score_as_the_run(tuned, seeing_model("idefics3"), tmp_path)
    with pytest.raises(sft.UserError, match="format=gguf cannot hold the vision tower"):
        tuned.export(tmp_path / "gguf", format="gguf")
    assert not (tmp_path / "gguf").exists()


def test_the_report_shows_each_image_with_its_own_answer(tuned):
    page = (tuned.path / "report.html").read_text()
    answers = page.partition("<h2>Before and after</h2>")[2].partition("<h2>")[0]
    assert answers.count('<div class="example">') == len(CHATS)
    assert answers.count('<img src="data:image/jpeg;base64,') == 6
    assert any("thumbnails" in row for row in tuned.answers["suspects"]["rows"])


def test_features_are_computed_once_and_again_if_damaged(tuned, use_devices, logs, tmp_path):
    use_devices(1)
    keys = {"eval_metrics": [], "data_cache_dir": tmp_path}
    expected = pytest.approx(tiny.column(tuned, "eval/avg_loss")[-1], rel=1e-5)
    assert tuned.evaluate(**keys)["eval/avg_loss"] == expected
    files = sorted(tmp_path.glob("image-features/*/*"))
    assert f"for {len(files)} tiles" in logs.text and len(files) == 14
    files[0].write_bytes(b"\1" + files[0].read_bytes()[1:-1] + b"\2")
    assert tuned.evaluate(**keys)["eval/avg_loss"] == expected
    assert "for 1 tiles" in logs.text


@pytest.mark.exhaustive
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("family", vision.FAMILIES)
def test_a_trained_tower_is_saved_loaded_and_exported(finetune, seeing_model, image_chats, tmp_path, family, lora):
    base = seeing_model(family)
    keys = ONE_UPDATE | image_keys(base) | {"train_file": image_chats, "eval_file": image_chats, "lora": lora}
    keys |= {"freeze_vision_encoder_params": False, "enable_checkpointing": True, "steps": 2}
    run = finetune(**keys)
    assert_exports_score_as_the_run(run, base, tmp_path)
    before, after = (safetensors.torch.load_file(x / "model.safetensors") for x in (base, tmp_path / "merged"))
    assert before.keys() == after.keys()
    assert all(not torch.equal(x, after[name]) for name, x in before.items() if "fc1.weight" in name)
    ours = sft.load(run).generate(CHATS[3][:1], max_new_tokens=3, logprobs=True)
    assert [x["logprob"] for x in ours.logprobs] == pytest.approx(
        vision.Reference(tmp_path / "merged").reply(CHATS[3][:1], 3), abs=1e-3
    )
    with pytest.raises(sft.UserError, match="freeze_vision_encoder_params: False -> True"):
        finetune(**keys | {"freeze_vision_encoder_params": True, "steps": 3})


@pytest.mark.exhaustive
def test_a_run_resumes_exactly_and_refuses_a_changed_image(finetune, seeing_model, image_chats, tmp_path):
    data = shutil.copytree(image_chats.parent, tmp_path / "data") / image_chats.name
    keys = {"model": seeing_model("gemma3"), "train_file": data, "eval_file": None, "enable_checkpointing": True}
    keys |= {"packing": True, "enable_data_shuffling": True, "per_device_batch_size": 1}
    whole = finetune(**keys, steps=4, run_name="whole")
    finetune(**keys, steps=2)
    assert tiny.column(finetune(**keys, steps=4), "learning/loss") == tiny.column(whole, "learning/loss")
    vision.picture(99, (60, 30)).save(data.with_name("0.png"))
    with pytest.raises(sft.UserError, match="holds a different run"):
        finetune(**keys, steps=5)


@pytest.mark.exhaustive
def test_pairs_with_images_have_the_losses_of_transformers(finetune, seeing_model):
    question, replies = CHATS[3][0], [vision.turn("assistant", text) for text in ("a cat", "old river stone")]
    rows = [{"prompt": [question], "chosen": replies[:1], "rejected": replies[1:]}]
    keys = {"model": seeing_model("gemma3"), "train_file": rows, "eval_file": None, "use_dpo": True}
    assert tiny.column(finetune(**keys | ONE_UPDATE), "learning/loss") == pytest.approx([0.693147], rel=1e-4)
    run = finetune(**keys | ONE_UPDATE, dpo={"algo": "orpo", "orpo_lambda": 0}, run_name="orpo")
    expected = reference(seeing_model("gemma3")).mean_loss([[question, replies[0]]]).item()
    assert tiny.column(run, "learning/loss") == pytest.approx([expected], rel=1e-4)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("gemma3", {"freeze_vision_encoder_params": False}, "train_file has no images"),
        ("llama", {"freeze_vision_encoder_params": False}, "is for SmolVLM"),
        ("gemma3", {"teacher_model": "self", "train_file": "images"}, "teacher_model cannot be shown images"),
        ("gemma3", {"streaming": True, "train_file": "images"}, "images, which streaming=true cannot take"),
        ("gemma3", {"reward": "exact_match", "train_file": "images"}, "images, which reward cannot take"),
        ("gemma3", {"max_image_size": 16, "train_file": "images"}, "takes every image at 24"),
    ],
)
def test_what_cannot_work_is_refused_by_name(
    finetune, seeing_model, model_folder, image_chats, family, changes, message
):
    folder = model_folder(family) if family == "llama" else seeing_model(family)
    with pytest.raises(sft.UserError, match=message):
        finetune(model=folder, **{key: {"self": folder, "images": image_chats}.get(x, x) for key, x in changes.items()})
