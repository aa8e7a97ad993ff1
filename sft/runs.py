"""Lists the runs in a folder, best first, with their scores and the keys in which they differ.

usage: python -m sft.runs [base_output_directory=runs] [format=table|json]

With format=json, each line has a run's name, status, best (the value of its best_metric) and keys.

example: python -m sft.runs format=json"""

import json
import sys
from collections.abc import Sequence
from typing import Any

from sft import api, cli
from sft.config.load import FIELDS
from sft.errors import UserError


def runs(keys: dict[str, Any]) -> None:
    is_json = cli.take_option(keys, "format", {"table": False, "json": True}, False)
    parent = keys.pop("base_output_directory", FIELDS["base_output_directory"].default)
    if keys:
        raise UserError(f"{next(iter(keys))} is no key of this command. It takes base_output_directory and format.")
    found = api.list_runs(parent)
    print("\n".join(map(json.dumps, found.rows)) if is_json else found)


def main(arguments: Sequence[str] | None = None) -> int:
    return cli.run_command(__doc__, runs, arguments, list_keys=False)


if __name__ == "__main__":
    sys.exit(main())
