"""Draws several replies to each prompt, scores them, and writes the good ones as training data.

usage: python -m sft.sample run=DIR|model=NAME input_file=FILE output=FILE reward=NAME [key=value ...]

  input_file=FILE        in any format that training reads; prompts alone are enough
  output=FILE            .jsonl, .json, .parquet, .csv, .tsv or .xlsx, for train_file
  reward=NAME            built-in scores such as final_number, or file.py:function; several are added up
  n=8                    replies to each prompt
  keep=best              best, all, or pairs of the best and the worst for use_dpo=true; with no reward, all
  temperature=1          with top_p=1, top_k=0 and seed=0
  max_new_tokens=N       the longest reply; by default a reply runs to its stop token
  train_data_columns=A,B the prompt's column and the reference's; by default those that the run trained on
  overwrite=false        replace an existing output
  skip_bad_rows=false    leave out a row with no prompt, or with no reference for a built-in score
  system=TEXT            a system prompt, in place of the run's
  tools=FILE             tool definitions as JSON, or that JSON itself
  step=N|best|last       a run's checkpoint; the last, unless it stopped early or has a best_metric

If it is stopped, the same command goes on. The model and sharding keys of `sft train --help` work too.

example: python -m sft.sample run=runs/first input_file=problems.jsonl output=solved.jsonl reward=final_number"""

import sys
from collections.abc import Sequence
from typing import Any

from sft import api, cli


def sample(keys: dict[str, Any]) -> None:
    cli.answer_file(api.sample_once, keys)


def main(arguments: Sequence[str] | None = None) -> int:
    return cli.run_command(__doc__, sample, arguments, list_keys=False)


if __name__ == "__main__":
    sys.exit(main())
