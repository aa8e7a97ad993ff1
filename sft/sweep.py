"""Trains once for each combination of some keys' values, and ranks the runs. The same command again resumes it.

usage: python -m sft.sweep [file.yml] model=NAME key="[a, b, ...]" [key=value ...]

It takes the keys of sft.train. A list that is given for a number or a choice is an axis.

example: python -m sft.sweep model=smollm2-135m train_file=train.csv eval_file=test.csv learning_rate="[1e-4, 3e-4]\""""

import sys
from collections.abc import Sequence
from typing import Any

from sft import api, cli


def sweep(keys: dict[str, Any]) -> None:
    runs = api.sweep_from(cli.start_of_command(), keys)

    from sft.sharding.hosts import is_leader

    if is_leader():
        print(runs)
        print(f"The report is {runs.report_path}")
        if runs.rows[0]["best"] is not None:
            print(f"The best run is {runs[0].path}")


def main(arguments: Sequence[str] | None = None) -> int:
    return cli.run_command(__doc__, sweep, arguments)


if __name__ == "__main__":
    sys.exit(main())
