"""Prints one JSON object with the eval/* values of a model, or of a run's checkpoint.

usage: python -m sft.evaluate [file.yml] run=DIR|model=NAME [key=value ...]

  eval_file=FILE         the data, or a list or a dict of sets; a run's own by default
  eval_metrics=NAMES     exact_match, macro_f1, valid_json, equal_json, json_fields, final_number, chrf, tool_calls,
                         or file.py:function; by default tool_calls, if the data has calls
  step=N|best|last       a run's checkpoint; the last, unless it stopped early or has a best_metric
  system_prompt_file=F   for the rows that have no system prompt
  output=FILE            also writes each row's file, line and loss, and with eval_metrics its answer and scores, as
                         .csv, .tsv, .jsonl, .json, .xlsx or .parquet; overwrite=true replaces an existing one

The model, data, eval and sharding keys of `sft train --help` work too.

example: python -m sft.evaluate run=runs/first step=best eval_file=test.csv eval_metrics=exact_match output=rows.csv"""

import json
import sys
from collections.abc import Sequence
from typing import Any

from sft import cli
from sft.jobs import launch


def evaluate(keys: dict[str, Any]) -> None:
    keys["overwrite"] = cli.take_option(keys, "overwrite", cli.BOOLEANS, False)
    print(json.dumps(launch.evaluate(*cli.take_run(keys), keys)))


def main(arguments: Sequence[str] | None = None) -> int:
    return cli.run_command(__doc__, evaluate, arguments, list_keys=False)


if __name__ == "__main__":
    sys.exit(main())
