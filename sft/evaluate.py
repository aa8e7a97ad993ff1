"""Prints one JSON object with the eval/* values of a model, or of a run's checkpoint.

usage: python -m sft.evaluate [file.yml] model=NAME eval_file=FILE [key=value ...]
       python -m sft.evaluate run=DIR [step=N] [eval_file=FILE] [key=value ...]"""

import json
import sys
from collections.abc import Sequence
from typing import Any

from sft import cli, run


def evaluate(keys: dict[str, Any]) -> None:
    if "run" in keys:
        step = cli.take_option(keys, "step", int, None)
        values = run.open_run(keys.pop("run")).evaluate(step, **keys)
    else:
        values = run.evaluate_model(**keys)
    print(json.dumps(values))


def main(arguments: Sequence[str] | None = None) -> int:
    return cli.run_command(__doc__, evaluate, arguments)


if __name__ == "__main__":
    sys.exit(main())
