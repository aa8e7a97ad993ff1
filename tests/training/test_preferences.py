"""DPO against TRL; ORPO and distillation against plain PyTorch; and the manual's own objective."""

import json
import math
import re
import signal

import datasets
import pytest
import torch
import trl
from torch.nn import functional

import sft
from sft import plan
from sft.jobs import loop
from sft.training.objectives.preference import Dpo
from tests import reference, tiny
from tests.training.test_what_trains import peft_adapter

PACKED = {"packing": True, "max_target_length": 512, "per_device_batch_size": 1}
# Each update holds all four pairs.
BATCHES = {
    "whole": (1, {}),
    "accumulated": (1, {"per_device_batch_size": 1, "gradient_accumulation_steps": 4}),
    "packed": (1, PACKED),
    "apart": (1, PACKED | {"share_prefixes": False}),
    "four devices": (4, {"ici_context_parallelism": 2}),
}
WEIGHTS = [0.5, 3.0, 1.0, 0.25]
ORPO = {"dpo.algo": "orpo", "dpo.orpo_lambda": 0.5}


def pair(prompt, chosen, rejected):
    replies = {name: [{"role": "assistant", "content": x}] for name, x in [("chosen", chosen), ("rejected", rejected)]}
    return {"prompt": prompt} | replies


# The first two share a prompt and a reply, and some replies begin alike. The last has an earlier reply, as context.
ASK = [{"role": "user", "content": "why the cat"}]
PAIRS = [
    pair(ASK, "the old dog", "the old bird sees"),
    pair(ASK, "the old dog", "a stone"),
    pair([{"role": "user", "content": "why the river"}], "green", "green and small"),
    pair([*ASK, {"role": "assistant", "content": "a dog"}, *ASK], "then eats", "likes"),
]


@pytest.fixture
def preference(keys, tmp_path):
    """Keys for DPO. The template ends a reply with its stop token, since TRL would also learn a newline after it."""
    (tmp_path / "template.jinja").write_text(tiny.TEMPLATE.replace("<|end|>\n", "<|end|>"))
    file = tiny.write_jsonl(tmp_path / "pairs.jsonl", PAIRS)
    own = {"train_file": file, "eval_file": file, "chat_template_path": tmp_path / "template.jinja"}
    return own | {"use_dpo": True, "steps": 4, "adam_weight_decay": 0, "max_target_length": 96}


def torch_steps(model, loss):
    optimizer, found = torch.optim.AdamW(model.parameters(), lr=3e-3, weight_decay=0), {}
    for _ in range(4):
        (value := loss()).backward()
        found.setdefault("learning/loss", []).append(value.item())
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        found.setdefault("learning/grad_norm", []).append(norm.item())
        optimizer.step()
        optimizer.zero_grad()
    return found


def assert_close(run, expected):
    for key, values in expected.items():
        assert tiny.column(run, key) == pytest.approx(values, rel=1e-3, abs=1e-5), key


@pytest.mark.parametrize("batch", tiny.in_ci(BATCHES, "packed"))
def test_dpo_matches_trl(finetune, keys, preference, tmp_path, batch, monkeypatch):
    monkeypatch.setattr("sft.training.objectives.preference.REPLIES_AT_ONCE", 3)  # As in a long row.
    devices, changes = BATCHES[batch]
    run = finetune(devices, **preference | changes, dpo={"dpo_beta": 0.3}, best_metric="likelihood_accuracy")
    settings = {"beta": 0.3, "max_steps": 4, "per_device_train_batch_size": 4, "learning_rate": 3e-3}
    settings |= {"lr_scheduler_type": "constant", "logging_steps": 1, "use_cpu": True, "bf16": False}
    trainer = trl.DPOTrainer(
        reference.load(keys["model"]),
        reference.load(keys["model"]),
        trl.DPOConfig(tmp_path / "trl", save_strategy="no", report_to="none", **settings),
        train_dataset=datasets.Dataset.from_list(PAIRS),
        processing_class=tiny.make_tokenizer(template=preference["chat_template_path"].read_text()),
    )
    trainer.train()
    names = {
        "loss": "loss",
        "grad_norm": "grad_norm",
        "rewards_margin": "rewards/margins",
        "rewards_chosen": "rewards/chosen",
    }
    assert_close(run, {f"learning/{a}": [float(x[b]) for x in trainer.state.log_history[:4]] for a, b in names.items()})
    assert tiny.column(run, "learning/total_weights") == [4] * 4
    assert tiny.column(run, "eval/avg_loss")[0] == pytest.approx(math.log(2), rel=1e-5)
    assert tiny.column(run, "eval/rewards_accuracy")[-1] == 1
    evals = {line["step"]: line["eval/likelihood_accuracy"] for line in run.metrics if "eval/avg_loss" in line}
    assert run.best_step == max(evals, key=evals.get) == 4
    assert {key[5:] for key in run.metrics[0]} >= set(Dpo.metrics)


@pytest.mark.exhaustive
def test_in_dpo_a_weight_counts_as_repeats_of_the_pair(finetune, preference, tmp_path):
    weighted = [row | {"weight": count / 4} for count, row in enumerate(PAIRS)]
    repeated = [row for count, row in enumerate(PAIRS) for _ in range(count)]
    runs = []
    for name, rows in [("weighted", weighted), ("repeated", repeated)]:
        file = tiny.write_jsonl(tmp_path / f"{name}.jsonl", rows)
        runs.append(finetune(**preference | PACKED | {"train_file": file, "eval_file": file}, run_name=name))
    names = ("learning/loss", "learning/grad_norm", "learning/rewards_margin", "eval/avg_loss", "eval/rewards_chosen")
    assert_close(runs[0], {name: tiny.column(runs[1], name) for name in names})
    assert tiny.column(runs[0], "learning/total_weights") == [1.5] * 4


def test_dpo_starts_at_its_own_reference_after_a_change_of_model_and_with_dropout(
    finetune, preference, tmp_path, monkeypatch
):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    # This adapter changes the output already, so dropout would too.
    peft_adapter(other := tiny.save_model("llama", tmp_path / "other", hidden_act="gelu"), tmp_path / "adapter")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "_compile", interrupt)
        finetune(**preference)
    assert list(tmp_path.glob("runs/run/reference-*.npz"))
    lora = {"lora_restore_path": tmp_path / "adapter", "lora_dropout": 0.5}
    run = finetune(**preference | {"steps": 1, "eval_interval": -1}, model=other, lora=lora)
    assert tiny.column(run, "learning/loss") == pytest.approx([math.log(2)], rel=1e-5)


@pytest.mark.parametrize("batch", tiny.in_ci(BATCHES, "accumulated"))
def test_orpo_matches_pytorch(finetune, keys, preference, batch):
    devices, changes = BATCHES[batch]
    # The first pair's chosen side goes on, with a user turn that does not count.
    pairs = [PAIRS[0] | {"chosen": [*PAIRS[0]["chosen"], *ASK, *PAIRS[2]["chosen"]]}, *PAIRS[1:]]
    tiny.write_jsonl(preference["train_file"], [x | {"weight": w} for x, w in zip(pairs, WEIGHTS, strict=True)])
    run, model = finetune(devices, **preference | changes | ORPO), reference.load(keys["model"])
    tokenizer = tiny.make_tokenizer(template=preference["chat_template_path"].read_text())

    def mean_log_prob(prompt, turns):
        def encode(count, **options):
            return tokenizer.apply_chat_template(prompt + turns[:count], **options)["input_ids"]

        ids = torch.tensor(encode(len(turns)))
        mask = torch.zeros(len(ids), dtype=torch.bool)
        for reply in range(0, len(turns), 2):
            mask[len(encode(reply, add_generation_prompt=True)) : len(encode(reply + 1))] = True
        return -reference.mean_loss(model, [(ids, mask)])

    def losses():
        chosen, rejected = (
            torch.stack([mean_log_prob(x["prompt"], x[side]) for x in pairs]) for side in ("chosen", "rejected")
        )
        return -chosen - 0.5 * functional.logsigmoid(torch.logit(chosen.exp()) - torch.logit(rejected.exp()))

    assert tiny.visits(run)["loss"][:4].tolist() == pytest.approx(losses().tolist(), rel=1e-3)
    assert_close(run, torch_steps(model, lambda: losses() @ torch.tensor(WEIGHTS) / sum(WEIGHTS)))


@pytest.mark.parametrize("batch", tiny.in_ci(BATCHES, "four devices"))
def test_distillation_from_another_family_matches_pytorch(finetune, keys, model_folder, tmp_path, batch):
    devices, changes = BATCHES[batch]
    chats = [chat | {"weight": weight} for chat, weight in zip(tiny.conversations(4, seed=1), WEIGHTS, strict=True)]
    file = tiny.write_jsonl(tmp_path / "four.jsonl", chats)
    distill = {"teacher_model": model_folder("gemma2"), "distill_alpha": 0.7, "distill_temperature": 2.0}
    run = finetune(devices, train_file=file, eval_file=file, steps=4, adam_weight_decay=0, **distill | changes)
    student, teacher, parts = reference.load(keys["model"]), reference.load(model_folder("gemma2")), []

    def loss():
        rows = reference.encode(file)
        ours, theirs = (
            torch.cat([x(ids[None]).logits[0, :-1][mask[1:]] for ids, mask in rows]) for x in (student, teacher)
        )
        weighted = [(ids, mask * weight) for (ids, mask), weight in zip(rows, WEIGHTS, strict=True)]
        weights = torch.cat([each[each > 0] for _, each in weighted])
        kls = functional.kl_div((ours / 2).log_softmax(-1), (theirs.detach() / 2).softmax(-1), reduction="none")
        kl, cross_entropy = kls.sum(-1) @ weights / weights.sum(), reference.mean_loss(student, weighted)
        parts.append((kl.item(), cross_entropy.item()))
        return 0.7 * 4 * kl + 0.3 * cross_entropy

    assert_close(run, torch_steps(student, loss))
    assert_close(
        run, dict(zip(("learning/kl", "learning/cross_entropy"), map(list, zip(*parts, strict=True)), strict=True))
    )
    untuned = [tiny.column(run, f"eval/{name}")[0] for name in ("kl", "cross_entropy", "avg_loss")]
    assert untuned == pytest.approx([*parts[0], tiny.column(run, "learning/loss")[0]], rel=1e-4)


@pytest.mark.parametrize("kind", tiny.in_ci(["dpo", "orpo", "teacher"], "dpo"))
def test_an_interrupted_run_resumes_to_the_same_losses(finetune, preference, model_folder, monkeypatch, logs, kind):
    own = {"dpo": preference, "orpo": preference | ORPO, "teacher": {"teacher_model": model_folder("gemma2")}}[kind]
    own = own | {"steps": 4, "per_device_batch_size": 1, "enable_checkpointing": True, "lora": True}
    whole = finetune(run_name="whole", **own)
    tiny.signal_at(monkeypatch, 2, signal.SIGTERM)
    with pytest.raises(sft.Interrupted):
        finetune(**own)
    logs.clear()
    run = finetune(**own)
    assert tiny.learning(run) == tiny.learning(whole) and "reference model" not in logs.text
    assert run.evaluate()["eval/avg_loss"] == pytest.approx(run.metrics[-1]["eval/avg_loss"], rel=1e-5)


def test_a_teacher_with_other_tokens_is_refused_and_one_that_fits_is_planned(finetune, keys, tmp_path, capsys):
    with pytest.raises(sft.UserError, match=r"teacher_model=.* a vocabulary of 400"):
        finetune(teacher_model=tiny.save_model("llama", tmp_path / "larger", vocab_size=400))
    other = tiny.save_model("llama", tmp_path / "other") / "tokenizer.json"
    content = json.loads(other.read_text())
    content["model"]["vocab"] |= {"a": content["model"]["vocab"]["b"], "b": content["model"]["vocab"]["a"]}
    other.write_text(json.dumps(content))
    with pytest.raises(sft.UserError, match="2 tokens differ"):
        finetune(teacher_model=other.parent)
    alone, taught = (tiny.run_spec(keys | more) for more in ({}, {"teacher_model": keys["model"]}))
    assert taught.needed_memory > alone.needed_memory
    arguments = {"model": keys["model"], "teacher_model": keys["model"], "max_target_length": 64, "eval_interval": -1}
    assert plan.main([*tiny.arguments(arguments), "format=json"]) == 0
    sizes = json.loads(capsys.readouterr().out)["steps"]["train"]["bytes_per_device"]
    assert sizes["teacher"] == sizes["weights"]


@pytest.mark.parametrize(
    "row",
    [
        {"Prompt": "why the cat", "Chosen": "the old dog", "Rejected": "a stone"},
        {side: ASK + PAIRS[1][side] for side in ("chosen", "rejected")},
        {side: ASK + PAIRS[1][side] for side in ("chosen", "rejected")} | {"prompt": "why the cat", "messages": ASK},
        {
            "input": {"messages": ASK},
            "preferred_output": PAIRS[1]["chosen"],
            "non_preferred_output": PAIRS[1]["rejected"],
        },
        {
            "conversations": [{"from": "human", "value": "why the cat"}],
            "chosen": {"from": "gpt", "value": "the old dog"},
            "rejected": {"from": "gpt", "value": "a stone"},
        },
    ],
)
def test_every_shape_of_pair_gives_the_same_tokens_and_needs_the_key(model_folder, row):
    found, expected = (sft.preview_data(model_folder("llama"), [x], use_dpo=True)[0] for x in (row, PAIRS[1]))
    assert found == expected and found["rejected"]["supervised"] == ["a stone<|end|>"]
    with pytest.raises(sft.UserError, match="use_dpo=true"):
        sft.preview_data(model_folder("llama"), [row])


def test_equal_and_overlong_pairs_are_dropped_and_counted(model_folder, tmp_path):
    (tmp_path / "pairs.csv").write_text(f"prompt,chosen,rejected\na,dog,cat\na,dog,dog\na,dog,{'cat ' * 40}\n")
    text = str(sft.preview_data(model_folder("llama"), tmp_path / "pairs.csv", use_dpo=True, max_target_length=32))
    assert "[[dog<|end|>]]" in text and "[[cat<|end|>]]" in text and "train: 1 examples" in text
    assert re.search(r"1 of 3 rows dropped: .* equal.*:3", text) and re.search(r"1 of 3 rows dropped: .* fit.*:4", text)


def test_the_manuals_own_objective(finetune, keys):
    code = re.search(r"```python\n(.*?)\n\n\nrun = ", (tiny.ROOT / "docs/preferences.md").read_text(), re.DOTALL)[1]
    exec(code, names := {})
    run, model = finetune(objective=names["Focal"](), steps=1), reference.load(keys["model"])
    exec(code + "\n# A comment changes nothing.", again := {})
    assert finetune(objective=again["Focal"](), steps=1).metrics == run.metrics
    exec(code.replace("** 2", "** 3"), edited := {})
    with pytest.raises(sft.UserError, match="the objective's code"):
        finetune(objective=edited["Focal"](), steps=1)
    log_probs = torch.cat(
        [
            model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[mask[1:], 0]
            for ids, mask in reference.encode(keys["train_file"])[:4]
        ]
    )
    assert tiny.column(run, "learning/loss") == pytest.approx(
        [-((1 - log_probs.exp()) ** 2 * log_probs).mean().item()], rel=1e-5
    )
    assert tiny.column(run, "learning/probability") == pytest.approx([log_probs.exp().mean().item()], rel=1e-4)
