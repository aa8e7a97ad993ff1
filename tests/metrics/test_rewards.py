"""Calling reward functions as TRL does, and saying where one fails."""

import asyncio
import functools
import math

import numpy as np
import pytest
import torch
from trl import rewards as trl_rewards

from sft.config.objects import name_rewards
from sft.errors import RunFailed, UserError
from sft.metrics.answers import Answer
from sft.metrics.rewards import Rewards, Sample, advantages

REPLIES = ["<think>\n1 + 1\n</think>\nIt is 2.", "3", "two two two two"]
SAMPLES = [
    Sample(
        f"rows.csv:{line}",
        [{"role": "user", "content": "1 + 1?"}],
        [{"role": "assistant", "content": text}],
        [7] * len(text.split()),
        {"level": line} | ({"hint": "even"} if line == 2 else {}),
        Answer(text, "#### 2", stopped=True),
    )
    for line, text in enumerate(REPLIES, 2)
]


def score(*rewards):
    return Rewards(*name_rewards(list(rewards))).score(SAMPLES, ["level", "hint"], step=5)


def test_trls_own_functions_work_unchanged():
    assert score(trl_rewards.think_format_reward).rewards == [1, 0, 0]
    overlong = trl_rewards.get_soft_overlong_punishment(max_completion_len=5, soft_punish_cache=2)
    assert score(overlong).rewards == overlong(completion_ids=[sample.ids for sample in SAMPLES]) == [-1, 0, -0.5]


def test_columns_come_by_name_and_rewards_add_up():
    def hinted(completions, hint, trainer_state, log_metric, **kwargs):
        log_metric("hints", 1)
        completions[0][0]["content"] = "changed"
        return [x and trainer_state.global_step for x in hint]

    async def levelled(level, scale):
        await asyncio.sleep(0)
        return torch.tensor(level) * scale

    scored = score("final_number", hinted, functools.partial(levelled, scale=10))
    assert scored.rewards == [1 + 5 + 20, 30, 40] and SAMPLES[0].completion[0]["content"] == REPLIES[0]
    assert list(scored.means().values()) == pytest.approx([32, 1, 1 / 3, 5, 30])
    assert scored.of_sample(1) == {"reward": 30, "reward.final_number": 0, "reward.levelled": 30}
    assert score(hinted).rewards == [5, None, None]
    assert score(lambda level: np.array(level), lambda level: level).rewards == [4, 6, 8]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (
            lambda level: [1 / (x - 3) for x in level],
            r"lambda raised ZeroDivisionError.* on rows.csv:3, with the reply '3'",
        ),
        (lambda level: [math.nan if x == 4 else 0 for x in level], "lambda returned nan for rows.csv:4"),
        (lambda level: [math.inf] * 3, "returned inf for rows.csv:2"),
        (lambda level: ["1"] * 3, "returned '1' for rows.csv:2"),
        (lambda level: 1.0, "a number for each of the 3 completions, but returned 1.0"),
        (lambda level: [1 / (len(level) - 3)], "on one of rows.csv:2, rows.csv:3, rows.csv:4"),
    ],
)
def test_a_failing_reward_is_named_with_its_row(function, message):
    with pytest.raises(RunFailed, match=message):
        score(function)


def test_a_reward_that_cannot_work_is_refused_at_once(tmp_path):
    (file := tmp_path / "mine.py").write_text("def check(answer, reference):\n    return 1\n")
    for entries, message in [
        (["final_numbr"], "Did you mean final_number"),
        ([f"{file}:other"], "has no function other"),
        ([f"{tmp_path}/absent.py:check"], "cannot load"),
        ([f"{file}:check"] * 2, "two rewards have the name check"),
        ([f"{file}:check"], r"check takes reference, which is not among the columns question, answer"),
    ]:
        with pytest.raises(UserError, match=message):
            Rewards(entries, {}).check_columns(["question", "answer"])


def test_advantages_leave_out_what_has_no_reward():
    found, deviation = advantages([1.0, None, 0.0])
    assert deviation == pytest.approx(0.5**0.5) and found == pytest.approx([0.707, 0, -0.707], abs=1e-3)
    # The mean of these is not exactly 0.1.
    assert not advantages([0.1] * 7)[0].any() and not advantages([None, 3.0])[0].any()
