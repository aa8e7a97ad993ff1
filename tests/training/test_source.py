"""A batch source with state, which reads the newest weights, under the real loop."""

from dataclasses import replace

import jax
import pytest
from flax import nnx

import sft
from sft.jobs import train
from sft.training.source import FixedBatches
from tests import tiny


def test_a_source_that_fails_saves_the_run_and_goes_on_from_its_state(finetune, monkeypatch):
    starts, weights = [], []

    class Sampling(FixedBatches):
        samples = True

        def row_lengths(self, step):
            return [tiny.LENGTH // 2]  # No batch has it, so the step is compiled again.

        def batches(self, start):
            starts.append((start.step, start.state))
            for step in range(start.step, self.steps):
                if (step, len(starts)) == (2, 1):
                    raise sft.UserError("The checker broke.")
                weights.append(sum(float(abs(x).sum()) for x in jax.tree.leaves(nnx.state(start.model, nnx.Param))))
                yield start.place(replace(self.dataset[step], source_state=[step], metrics={"learning/drawn": step}))

    monkeypatch.setattr(train, "FixedBatches", Sampling)
    settings = {"enable_checkpointing": True, "steps": 4, "warmup_steps_fraction": 0}
    with pytest.raises(sft.UserError, match=r"The checker broke\..*the checkpoint of step 2"):
        finetune(**settings)
    run = finetune(**settings)
    assert starts == [(0, None), (2, [1])] and len(set(weights)) == 4
    assert [line["learning/drawn"] for line in run.metrics if "learning/loss" in line] == [0, 1, 2, 3]
    assert run.summary["seconds"]["sampling"] > 0
