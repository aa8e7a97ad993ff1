"""A whole task: a system prompt, scores, the best step, a chat, several data sets, and the defaults."""

import csv
import io
import itertools
import math
import signal
from collections import Counter

import pytest
import transformers

import sft
from sft import chat, progress, train
from sft.config import load_config
from sft.data.batching.epochs import Epochs
from sft.data.prepare import prepare_data
from sft.inference import drafts, engine
from sft.inference.questions import QuestionReader
from sft.inference.scoring import Scorer
from sft.metrics.logger import BufferedLogger
from sft.setup import tuning
from tests import tiny

SYSTEM = 'why "the" {{ old }} river\n' + "sees a small stone and " * 9 + "then"
TICKETS = [(f"{a} {b}", a) for a, b in itertools.product(["cat", "dog", "bird"], ["eats", "sees", "likes", "and"])]


def write_csv(path, rows, header=("text", "category"), **options):
    with path.open("w", newline="") as file:
        csv.writer(file, **options).writerows([header, *rows])
    return path


@pytest.fixture(scope="module")
def router(model_folder, tmp_path_factory):
    """A run that learns to repeat a ticket's first word, and is then given one set that it must get wrong."""
    folder = tmp_path_factory.mktemp("router")
    (folder / "system.txt").write_text(SYSTEM + "\n", encoding="utf-16", newline="\r\n")
    sets = [write_csv(folder / "known.csv", TICKETS), write_csv(folder / "other.csv", [("cat eats", "dog")] * 2)]
    keys = {"system_prompt_file": folder / "system.txt", "max_target_length": 256, "base_output_directory": folder}
    keys |= {"steps": 60, "learning_rate": 0.02, "eval_interval": 20, "max_num_checkpoints_to_keep": 1}
    metrics = ["exact_match", "macro_f1", len_of]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiny.jax, "devices", lambda everything=tiny.jax.devices(): everything[:1])  # noqa: B008
        yield sft.finetune(
            model_folder("llama"), sets[0], sets, eval_metrics=metrics, best_metric="exact_match", **keys
        )


def len_of(answer, reference):
    return len(answer)


def test_scores_cover_each_set_and_agree_with_evaluate_and_the_report(router, monkeypatch, logs):
    first, *_, last = (line for line in router.metrics if "eval/avg_loss" in line)
    assert (first["eval/exact_match"], last["eval/known/exact_match"], last["eval/other/exact_match"]) == (0, 1, 0)
    assert last["eval/exact_match"] == 12 / 14 and last["eval/known/len_of"] == pytest.approx(10 / 3)
    parts = (last[f"eval/{x}/avg_loss"] * last[f"eval/{x}/total_weights"] for x in ("known", "other"))
    assert sum(parts) == pytest.approx(last["eval/avg_loss"] * last["eval/total_weights"])
    monkeypatch.setattr(progress, "LOG_SECONDS", 0)
    add, decoded = engine.Engine.add, []
    monkeypatch.setattr(engine.Engine, "add", lambda self, request: (decoded.append(request), add(self, request)))
    found = router.evaluate(step="last")
    assert "eval prompts: 12 of 14 done" in logs.text and "14 of 14 done" in logs.text
    assert len(decoded) == 2, "the loss pass has shown that the other answers are their references"
    monkeypatch.setattr(drafts, "CERTAIN", math.inf)
    assert all(x == found[key] for key, x in router.evaluate(step="last").items() if "seconds" not in key)
    assert len(decoded) == 2 + 14
    assert all(found[key] == pytest.approx(last[key]) for key in found if "seconds" not in key)
    assert router.answers["scores"]["exact_match"] == {"before": 0, "after": 12 / 14}
    page = (router.path / "report.html").read_text()
    assert "was answered as" in page and "Eval exact match" in page and page.count("and then&lt;") == 1
    assert page.index('<span class="label">Reference</span><pre>dog') < page.index('class="match"')
    assert "remat_policy</td>" not in page and "warmup_steps_fraction" not in page


def test_answers_that_follow_their_reference_partway_or_to_the_limit_are_those_of_plain_decoding(
    router, tmp_path, monkeypatch
):
    rows = [("cat eats", "cat and dog"), ("dog sees", "dog"), ("bird and", "cat bird"), ("bird eats", "bird")]
    keys, answers, lines = {"eval_file": write_csv(tmp_path / "partly.csv", rows)}, [], Scorer.line
    monkeypatch.setattr(Scorer, "line", lambda *given: (answers.append(given[2]), lines(*given))[1])
    for certain, limit in itertools.product((drafts.CERTAIN, math.inf), (1, 8)):
        monkeypatch.setattr(drafts, "CERTAIN", certain)
        router.evaluate(step="last", eval_max_new_tokens=limit, **keys)
    assert answers[:2] == answers[2:] and [x.text for x in answers[1]] == ["cat", "dog", "bird", "bird"]
    assert [x.stopped for x in answers[0] + answers[1]] == [False] * 4 + [True] * 4


def test_exact_match_alone_decodes_no_wrong_answer_unless_its_text_is_asked_for(router, tmp_path, monkeypatch):
    rows = [("cat eats", "dog"), ("dog sees", "dog"), ("bird and", "bird cat"), ("bird eats", "cat")]
    keys = {"eval_file": write_csv(tmp_path / "wrong.csv", rows), "eval_metrics": ["exact_match"], "step": "last"}
    add, decoded = engine.Engine.add, []
    monkeypatch.setattr(engine.Engine, "add", lambda self, request: (decoded.append(request), add(self, request)))
    assert router.evaluate(**keys)["eval/exact_match"] == 1 / 4 and not decoded
    assert router.evaluate(**keys, output=tmp_path / "out.csv")["eval/exact_match"] == 1 / 4 and len(decoded) == 2
    written = csv.DictReader((tmp_path / "out.csv").read_text(encoding="utf-8-sig").splitlines())
    assert [(x["answer"], x["finish_reason"]) for x in written] == [(text.split()[0], "stop") for text, _ in rows]


@pytest.mark.parametrize(
    ("begun", "has_left"),
    [("", False), (" \nca", False), ("cat ", False), ("<thi", False), ("<think>a dog", False), ("cats", True)],
)
def test_an_answer_has_left_its_reference_only_if_nothing_can_mend_it(model_folder, tmp_path, begun, has_left):
    data = prepare_data(
        load_config({"model": model_folder("llama"), "train_file": write_csv(tmp_path / "a.csv", TICKETS[:1])}), {}
    )
    reader = QuestionReader(data.train, data.renderer, data.renderer.stop_ids())
    tokens = data.renderer.tokenizer.encode(begun, add_special_tokens=False)
    assert reader.has_left_reference(next(reader.last_replies([0])), tokens) == has_left


def test_the_best_step_is_kept_and_named(router, tmp_path):
    scores = {line["step"]: line["eval/exact_match"] for line in router.metrics if "eval/avg_loss" in line}
    assert 0 < router.best_step == max(scores, key=scores.get) < 60
    assert {path.name for path in (router.path / "checkpoints").iterdir()} == {str(router.best_step), "60"}
    router.export(tmp_path / "tuned", step="best")
    assert f"for {router.best_step} steps" in (tmp_path / "tuned/README.md").read_text()
    tokenizer, ask = transformers.AutoTokenizer.from_pretrained(tmp_path / "tuned"), [{"role": "user", "content": "a"}]
    assert f"system\n{SYSTEM}<|end|>" in tokenizer.apply_chat_template(ask, tokenize=False)
    assert "stone" not in tokenizer.apply_chat_template([{"role": "system", "content": "b"}, *ask], tokenize=False)


def test_a_chat_from_a_pipe_goes_on_after_a_stopped_reply(router, monkeypatch, capsys):
    extend, calls = engine.Engine._extend, itertools.count()

    def stopping(self, sequence, *sampled):
        if next(calls) == 0:
            raise KeyboardInterrupt
        return extend(self, sequence, *sampled)

    monkeypatch.setattr(engine.Engine, "_extend", stopping)
    monkeypatch.setattr("sys.stdin", io.StringIO("bird and\ncat eats\n\n/clear\ndog sees\n/exit\nbird sees\n"))
    assert chat.main([f"run={router.path}"]) == 0 and capsys.readouterr().out == "\ncat\ndog\n"


def test_patience_ends_a_run_and_the_closing_lines_name_the_best_step(keys, use_devices, monkeypatch, capsys):
    use_devices(1)
    losses, write = iter([5, 4, 3, 3, 4, 1]), BufferedLogger.write_eval

    def with_known_losses(self, step, line):
        write(self, step, line | {"eval/avg_loss": next(losses, 9)})

    monkeypatch.setattr(BufferedLogger, "write_eval", with_known_losses)
    own = {
        "steps": 9,
        "eval_interval": 1,
        "early_stopping_patience": 2,
        "enable_checkpointing": True,
        "per_device_batch_size": 4,
    }
    assert train.main(tiny.arguments(keys | own)) == 0
    output = capsys.readouterr()
    assert "at step 4, where early_stopping_patience ran out" in output.out and "The best step is 2" in output.out
    assert "step=best output=" in output.out and " left\n" in output.err
    assert train.main(tiny.arguments(keys | own)) == 0 and "already finished" in capsys.readouterr().err
    assert train.main(tiny.arguments(keys | {"best_metric": "exact_match"})) == 2


@pytest.mark.parametrize("keys", [{}, {"packing": False}, {"enable_data_shuffling": False}])
def test_files_are_mixed_by_their_shares_and_each_is_used_up_before_it_repeats(model_folder, tmp_path, keys):
    small, large = (tiny.write_jsonl(tmp_path / f"{n}.jsonl", tiny.conversations(n, n)) for n in (4, 36))
    config = load_config(
        {"model": model_folder("llama"), "train_file": f"{{{small}: 3, {large}: 1}}", "max_target_length": 128} | keys
    )
    epochs = Epochs(split := prepare_data(config, {}).train)
    assert "An epoch draws 30 from the 4 of 4, 10 from the 36 of 36" in split.describe()
    rows = [epochs[row].tolist() for row in range(epochs.rows_in(4))]
    counts = Counter(itertools.chain(*rows))
    assert [counts[n] for n in range(4)] == [30] * 4 and Counter(counts[n] for n in range(4, 40)) == {1: 32, 2: 4}
    assert Epochs(split)[len(rows) - 1].tolist() == rows[-1]


def test_open_keys_are_chosen_and_printed_and_a_resumed_run_keeps_them(finetune, monkeypatch, logs):
    own = {
        "steps": None,
        "learning_rate": None,
        "run_name": None,
        "enable_checkpointing": True,
        "per_device_batch_size": 12,
    }
    tiny.signal_at(monkeypatch, 3, signal.SIGTERM)
    with pytest.raises(sft.Interrupted):
        finetune(**own)
    assert "learning_rate=0.0002 num_epoch=5 eval_interval=2, which makes 10 updates" in logs.text
    monkeypatch.setattr(tuning, "RATE_TIMES_WIDTH", 5)
    monkeypatch.setattr(tuning, "MOST_EPOCHS", 1)
    run = finetune(**own)
    assert tiny.column(run, "learning/current_learning_rate") == pytest.approx([2e-4] * 10)
    given = finetune(**own | {"num_epoch": 1, "learning_rate": 2e-5})
    assert tiny.column(given, "learning/current_learning_rate") == pytest.approx([2e-5] * 2)
