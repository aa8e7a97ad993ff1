"""Writes each row of a file with the model's prediction. If it is stopped, the same command goes on.

usage: python -m sft.predict run=DIR|model=NAME input_file=FILE output=FILE [key=value ...]

  input_file=FILE        in any format that training reads; replies in it are not shown to the model
  output=FILE            .csv, .tsv, .jsonl, .json, .xlsx or .parquet
  input_column=NAME      the prompt's column; by default the one that the run trained on
  output_column=NAME     the new column; prediction by default. Tool calls are written there as JSON
  overwrite=false        replace an existing output
  skip_bad_rows=false    keep a row whose prompt is missing or too long, with an empty prediction
  system=TEXT            a system prompt, in place of the run's
  step=N|best|last       a run's checkpoint; the last, unless it stopped early or has a best_metric
  max_new_tokens=N       the longest reply; by default a reply runs to its stop token
  temperature=0          0 is greedy; above that, top_p=1, top_k=0 and seed=0 apply
  stop=TEXT              ends a reply; also a JSON list, such as stop='["\\n", "END"]'
  tools=FILE             tool definitions as JSON, or that JSON itself
  n=1                    replies to each prompt
  logprobs=false         true for each token's log-probability, or N for those of the N likeliest tokens too

The model and sharding keys of `sft train --help` work too. On several hosts, run it on each.

example: python -m sft.predict run=runs/first step=best input_file=tickets.csv output=labelled.csv"""

import sys
from collections.abc import Sequence
from typing import Any

from sft import api, cli


def predict(keys: dict[str, Any]) -> None:
    cli.answer_file(api.predict_once, keys)


def main(arguments: Sequence[str] | None = None) -> int:
    return cli.run_command(__doc__, predict, arguments, list_keys=False)


if __name__ == "__main__":
    sys.exit(main())
