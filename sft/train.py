"""Fine-tunes a model. The same command again resumes it.

usage: python -m sft.train [file.yml] model=NAME [train_file=FILE] [key=value ...]

example: python -m sft.train model=smollm2-135m train_file=train.csv eval_file=test.csv eval_metrics=exact_match"""

import shlex
import sys
from collections.abc import Sequence
from typing import Any

from sft import api, cli
from sft.jobs import launch
from sft.storage.run_folder import saved_steps

ENDINGS = {
    "target_reached": ", which meets target_eval_loss",
    "stopped_early": ", where early_stopping_patience ran out",
}


def train(keys: dict[str, Any]) -> None:
    finished = api.Run(launch.train(keys, cli.start_of_command()))

    from sft.sharding.hosts import is_leader

    if not is_leader():
        return
    if evals := [line for line in finished.metrics if "eval/avg_loss" in line]:
        first, last = evals[0], evals[-1]
        reached = ENDINGS.get(finished.summary.get("status", ""), "")
        name, sign = (
            ("The held-out reward", -1) if last.get("eval/reward") == -last["eval/avg_loss"] else ("Eval loss", 1)
        )
        before, after = (sign * line["eval/avg_loss"] + 0.0 for line in (first, last))
        print(f"{name} went from {before:.4f} at step {first['step']} to {after:.4f} at step {last['step']}{reached}.")
    if match := finished.answers.get("scores", {}).get("exact_match"):
        count = len(finished.answers["examples"])
        before, after = (round(match[side] * count) for side in ("before", "after"))
        print(f"Exact answers to {count} eval prompts: {before} before, {after} after.")
    if "drift" in finished.summary:
        print(f"Drift from the base model, on general prompts: {finished.summary['drift']:.3g}.")
    saved, best, choice = saved_steps(finished.path / "checkpoints"), finished.best_step, ""
    if best is not None:
        value = next(line[f"eval/{finished.best_metric}"] for line in evals if line["step"] == best)
        when = "" if best else ", before any training"
        print(f"The best step is {best}, with {finished.best_metric} {value:.4g}{when}.")
        choice = " step=best" if best in saved[:-1] else ""
    print(f"The report is {finished.path / 'report.html'}")
    if saved:
        print(
            f"For a Hugging Face model: python -m sft.export run={shlex.quote(str(finished.path))}{choice} output=tuned"
        )
    print(f"Results are in {finished.path}")


def main(arguments: Sequence[str] | None = None) -> int:
    return cli.run_command(__doc__, train, arguments)


if __name__ == "__main__":
    sys.exit(main())
