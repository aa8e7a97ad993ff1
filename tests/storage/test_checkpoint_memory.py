"""A checkpoint's copy of the state, and a step's buffers, are not in a CPU's memory together."""

import jax
import pytest

from sft.storage.checkpoints import saved_steps
from sft.training.steps import TrainStep


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="an accelerator writes in the background")
def test_a_cpu_starts_no_step_while_a_checkpoint_is_being_written(finetune, tmp_path, monkeypatch):
    call, saved = TrainStep.__call__, []

    def step(self, tokens):
        saved.append(list(saved_steps(tmp_path / "run" / "checkpoints")))
        return call(self, tokens)

    monkeypatch.setattr(TrainStep, "__call__", step)
    finetune(steps=3, enable_checkpointing=True, checkpoint_period=1, base_output_directory=tmp_path, run_name="run")
    assert saved == [[], [1], [1, 2]]
