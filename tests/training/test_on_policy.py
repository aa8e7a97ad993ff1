"""GRPO against TRL and on-policy distillation against PyTorch, on fixed samples; and whole runs that sample."""

import json
import math
import signal

import datasets
import pytest
import torch
import trl

import sft
from sft import plan
from sft.jobs import on_policy
from tests import reference, tiny
from tests.sharding.test_hosts import endings, two_hosts
from tests.training.test_what_trains import peft_adapter

ROWS = [{"prompt": [{"role": "user", "content": text}], "word": "old"} for text in ("why the cat", "why the river")]
# The first group's replies share tokens whose advantages have both signs, and its last is cut off. The second is tied.
REPLIES = ["the old dog<|end|>", "the old old<|end|>", "the bird<|end|>", "a stone and then"]
REPLIES += ["green<|end|>", "green and small<|end|>", "a<|end|>", "a<|end|>"]
LAYOUTS = {
    "one row": (1, {}),
    "apart": (1, {"share_prefixes": False}),
    "split groups": (1, {"max_target_length": 24}),
    "four devices": (4, {"ici_tensor_parallelism": 2, "per_device_batch_size": 0.5}),
    "context": (4, {"ici_context_parallelism": 2, "per_device_batch_size": 0.5}),
}
CLIPPED = {"grpo_beta": 0.3, "num_iterations": 3, "grpo_epsilon": 0.05, "temperature": 0.7}
TRL_NAMES = {"grpo_beta": "beta", "grpo_epsilon": "epsilon"}


def count_of_word(completions, word, **kwargs):
    return [reply[0]["content"].count(x) for reply, x in zip(completions, word, strict=True)]


def high_ids(completion_ids, **kwargs):
    return [sum(token > 200 for token in ids) / len(ids) for ids in completion_ids]


def reply_ids():
    return [tiny.make_tokenizer().encode(text, add_special_tokens=False) for text in REPLIES]


@pytest.fixture
def sampled(tmp_path):
    """Keys for a run whose updates each hold both prompts."""
    keys = {"train_file": tiny.write_jsonl(tmp_path / "prompts.jsonl", ROWS), "eval_file": None, "packing": True}
    keys |= {"per_device_batch_size": 2, "opt_type": "sgd", "learning_rate": 0.1, "adam_weight_decay": 0}
    return keys | {"rl.num_generations": 4, "rl.max_new_tokens": 6}


@pytest.fixture
def fixed(sampled, monkeypatch):
    monkeypatch.setattr(on_policy, "draw", lambda *arguments, ids=reply_ids(): ids)  # noqa: B008
    return sampled


def trl_run(model, rl, folder):
    class Fixed(trl.GRPOTrainer):
        def _generate_single_turn(self, *arguments, **options):
            return reply_ids(), None, None

    settings = {TRL_NAMES.get(key, key): value for key, value in rl.items()}
    settings |= {"num_generations": 4, "per_device_train_batch_size": 8, "shuffle_dataset": False, "max_steps": 3}
    settings |= {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant", "logging_steps": 1}
    config = trl.GRPOConfig(folder, use_cpu=True, bf16=False, save_strategy="no", report_to="none", **settings)
    trainer = Fixed(model, count_of_word, config, datasets.Dataset.from_list(ROWS), None, tiny.make_tokenizer())
    trainer.train()
    return trainer.state.log_history[:3]


@pytest.mark.parametrize(
    "case",
    tiny.in_ci(
        [
            *(f"{terms}, llama, {layout}" for terms in ("plain", "clipped") for layout in LAYOUTS),
            *("kl, llama, one row", "clipped, gemma2, one row", "clipped, lora, one row"),
        ],
        "plain, llama, one row",
        "clipped, gemma2, one row",
    ),
)
def test_grpo_matches_trl(finetune, fixed, model_folder, tmp_path, case):
    terms, family, layout = case.split(", ")
    rl, (devices, changes) = {"plain": {}, "kl": {"grpo_beta": 0.3}, "clipped": CLIPPED}[terms], LAYOUTS[layout]
    folder = model_folder(family.replace("lora", "llama"))
    theirs = peft_adapter(folder, tmp_path / "adapter") if family == "lora" else reference.load(folder)
    lora = {"lora_restore_path": tmp_path / "adapter"} if family == "lora" else None
    run = finetune(devices, **fixed | changes, model=folder, reward=count_of_word, rl=rl, lora=lora)
    expected = trl_run(theirs, rl, tmp_path / "trl")
    names = {"loss": "loss", "grad_norm": "grad_norm", "reward": "reward", "reply_length": "completions/mean_length"}
    names |= {"cut_replies": "completions/clipped_ratio", "tied_groups": "frac_reward_zero_std"}
    for ours, name in (names | ({"kl": "kl"} if rl else {})).items():
        values = [float(line[name]) for line in expected if name in line]
        assert tiny.column(run, f"learning/{ours}")[: len(values)] == pytest.approx(values, rel=1e-4, abs=1e-6), name
    if terms == "clipped":
        assert expected[-1]["clip_ratio/region_mean"] > 0
    if case == "plain, llama, one row":
        prompt = tiny.make_tokenizer().apply_chat_template(ROWS[0]["prompt"], add_generation_prompt=True)["input_ids"]
        distinct = {tuple(ids[: end + 1]) for ids in reply_ids()[:4] for end in range(len(ids))}
        assert tiny.column(run, "perf/computed_tokens") == [len(prompt) + len(distinct)] * 3


@pytest.mark.parametrize("layout", tiny.in_ci(["one row", "four devices"], "one row"))
def test_on_policy_distillation_is_the_reverse_kl(finetune, fixed, keys, model_folder, layout):
    devices, changes = LAYOUTS[layout]
    teacher = {"teacher_model": model_folder("gemma2"), "distill_on_policy": True}
    run = finetune(devices, **fixed | changes | teacher, steps=1)
    models, parts = (reference.load(keys["model"]), reference.load(model_folder("gemma2")).requires_grad_(False)), []
    for number, reply in enumerate(reply_ids()):
        prompt = tiny.make_tokenizer().apply_chat_template(ROWS[number // 4]["prompt"], add_generation_prompt=True)
        ids = torch.tensor([prompt["input_ids"] + reply])
        ours, theirs = (model(ids).logits[0, -len(reply) - 1 : -1].log_softmax(-1) for model in models)
        parts.append((ours.exp() * (ours - theirs)).sum(-1))
    (loss := torch.cat(parts).mean()).backward()
    norm = torch.nn.utils.get_total_norm([x.grad for x in models[0].parameters()])
    reference.assert_matches(run, {"learning/loss": [loss.item()], "learning/grad_norm": [norm.item()]})


def test_tied_rewards_cost_nothing_and_end_the_run(finetune, fixed, monkeypatch, logs):
    monkeypatch.setattr(on_policy, "TIED_AT_START", 3)
    monkeypatch.setattr(on_policy, "TIED_LATER", 4)
    keys = fixed | {"steps": 9, "enable_checkpointing": True}

    def train(step_that_differs):
        def reward(completions, trainer_state):
            return [number * (trainer_state.global_step == step_that_differs) for number in range(len(completions))]

        return finetune(**keys, reward=reward)

    with pytest.raises(sft.RunFailed, match=r"In 3 updates in a row, all replies .* equal rewards.*step 2"):
        train(None)
    run = train(3)
    assert run.summary["status"] == "finished" and "Training ends here" in logs.text
    assert [bool(x) for x in tiny.column(run, "perf/computed_tokens")] == [step == 3 for step in range(8)]
    assert [bool(x) for x in tiny.column(run, "learning/grad_norm")] == [step == 3 for step in range(8)]


@pytest.mark.parametrize("kind", tiny.in_ci(["reused", "plain", "teacher", "four devices"], "reused"))
def test_a_run_that_samples_resumes_exactly_and_evaluates(finetune, sampled, model_folder, monkeypatch, kind):
    own = {"reward": high_ids}
    if kind == "teacher":
        own = {"teacher_model": model_folder("gemma2"), "distill_on_policy": True}
    own |= {"rl": {"num_iterations": 2, "grpo_beta": 0.1}, "lora": True} if kind == "reused" else {}
    own |= LAYOUTS[kind][1] | {"devices": 4} if kind in LAYOUTS else {}
    keys = sampled | own | {"eval_file": sampled["train_file"], "eval_interval": 2, "steps": 4}
    keys |= {"enable_checkpointing": True}
    whole = finetune(run_name="whole", **keys)
    tiny.signal_at(monkeypatch, 3, signal.SIGTERM)
    with pytest.raises(sft.Interrupted):
        finetune(**keys)
    run = finetune(**keys)
    assert tiny.learning(run) == tiny.learning(whole) and all(tiny.column(run, "learning/grad_norm"))
    assert min(whole.summary["seconds"]["sampling"], *tiny.column(run, "perf/sampling_seconds")) > 0
    found = run.evaluate(step="last", **({} if kind == "teacher" else {"reward": high_ids}))
    assert found["eval/avg_loss"] == pytest.approx(run.metrics[-1]["eval/avg_loss"], rel=1e-5)
    if kind != "teacher":
        model = reference.load(keys.get("model", model_folder("llama")))
        prompts = tiny.make_tokenizer().apply_chat_template([x["prompt"] for x in ROWS], add_generation_prompt=True)
        greedy = [reference.greedy(model, prompt, 6, {2}) for prompt in prompts["input_ids"]]
        rewards = {line["step"]: line["eval/reward"] for line in run.metrics if "eval/reward" in line}
        assert rewards[0] == pytest.approx(sum(high_ids(greedy)) / 2)
        assert (run.best_metric, run.best_step) == ("reward", max(rewards, key=rewards.get))


@pytest.mark.exhaustive
def test_a_reward_rises_and_the_report_shows_it(finetune, sampled):
    keys = sampled | {"eval_file": sampled["train_file"], "opt_type": "adamw", "learning_rate": 1e-2, "steps": 40}
    run = finetune(**keys, reward=high_ids, report_prompts=2, eval_interval=5, early_stopping_patience=3)
    rewards = tiny.column(run, "learning/reward")
    assert sum(rewards[-5:]) / 5 > 0.8 > 0.65 > sum(rewards[:3]) / 3 and run.summary["status"] == "stopped_early"
    assert run.answers["scores"]["reward"]["after"] > run.answers["scores"]["reward"]["before"]
    page = (run.path / "report.html").read_text()
    assert "Train reward" in page and "held-out reward" in page and "ended with" not in page
    assert "exact_match" not in run.answers["scores"]


@pytest.mark.parametrize("failure", tiny.in_ci(["math.nan", "1 / 0"], "math.nan"))
def test_a_failing_reward_saves_the_run_and_the_mended_one_goes_on(finetune, fixed, tmp_path, failure):
    def train(value):
        source = "import math\ndef check(prompts, trainer_state, **kwargs):\n    step = trainer_state.global_step\n"
        source += f"    return [{value} if step == 2 and 'river' in str(x) else n for n, x in enumerate(prompts)]\n"
        (tmp_path / "mine.py").write_text(source)
        return finetune(**fixed, reward=f"{tmp_path}/mine.py:check", enable_checkpointing=True)

    with pytest.raises(sft.RunFailed, match=r"The reward check .*prompts.jsonl:2, .*checkpoint of step 2"):
        train(failure)
    assert [math.isfinite(x) for x in tiny.column(train("0"), "learning/loss")] == [True] * 3
    with pytest.raises(sft.UserError, match="the code of the reward is different"):
        train("1")


@pytest.mark.exhaustive
def test_a_run_that_samples_is_planned_and_previewed(keys, sampled, capsys):
    arguments = {"model": keys["model"], "train_file": sampled["train_file"], "reward": "valid_json"}
    assert "why the cat" in str(sft.preview_data(**arguments))
    assert plan.main([*tiny.arguments(arguments), "rl.max_new_tokens=16", "format=json"]) == 0
    assert json.loads(capsys.readouterr().out)["steps"]["train"]["bytes_per_device"]["weights"]


def test_the_memory_estimate_counts_the_reference(keys, sampled):
    plain, with_kl = (tiny.run_spec(keys | sampled | {"reward": "chrf", "rl.grpo_beta": beta}) for beta in (0, 0.1))
    weights = sum(x.numel() * 4 for x in reference.load(keys["model"]).parameters()) / len(plain.devices)
    assert with_kl.needed_memory - plain.needed_memory == pytest.approx(weights, rel=0.05)


@pytest.mark.exhaustive
def test_two_processes_learn_as_one_does_and_only_the_first_calls_the_reward(finetune, keys, sampled, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import jax\ndef first(completion_ids):\n    assert not jax.process_index()\n"
        "    return [ids[0] for ids in completion_ids]\n"
    )
    own = sampled | {"reward": f"{tmp_path}/mine.py:first", "eval_file": sampled["train_file"], "steps": 2}
    own |= {"rl.num_iterations": 2, "rl.grpo_beta": 0.1, "per_device_batch_size": 1}
    with two_hosts(keys | own | {"run_name": "together"}) as processes:
        for _, log, code in endings(processes):
            assert code == 0, log
    together, alone = sft.open_run(keys["base_output_directory"] / "together"), finetune(4, **own)
    for key in ("learning/reward", "learning/grad_norm", "eval/reward"):
        assert tiny.column(together, key) == pytest.approx(tiny.column(alone, key), rel=1e-4)


@pytest.mark.exhaustive
def test_a_sweep_ranks_by_the_reward_and_a_run_is_scored_by_row_and_exported(keys, sampled, use_devices, tmp_path):
    use_devices(1)
    own = sampled | {"eval_file": sampled["train_file"], "enable_checkpointing": True, "steps": 2, "lora": True}
    runs = sft.run_sweep(**keys | own | {"learning_rate": [0.0, 1.0], "rl.grpo_beta": 0.1}, reward=high_ids)
    assert [row["best"] for row in runs.rows] == [max(tiny.column(run, "eval/reward")) for run in runs]
    found = runs[0].evaluate(reward=high_ids, output=tmp_path / "rows.jsonl")
    rows = [json.loads(line) for line in (tmp_path / "rows.jsonl").read_text().splitlines()]
    assert sum(row["reward"] for row in rows) / 2 == pytest.approx(found["eval/reward"])
    runs[0].export(tmp_path / "tuned")
    assert "GRPO" in (tmp_path / "tuned/README.md").read_text()
