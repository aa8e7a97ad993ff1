"""Writes one HTML page for a run, or for several side by side. It works offline.

usage: python -m sft.report DIR [DIR ...] [output=FILE]

A DIR is a run, or a folder of runs. Without output=, the page is report.html in the one DIR, or here for several.

example: python -m sft.report runs/first runs/second output=both.html"""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sft import api, cli
from sft.errors import UserError


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    folders = [word for word in arguments if Path(word).is_dir() or not ("=" in word or word.startswith("-"))]

    def report(keys: dict[str, Any]) -> None:
        output, named = (
            keys.pop("output", None),
            [keys.pop(key) for key in ("run", "base_output_directory") if key in keys],
        )
        if keys or not folders + named:
            raise UserError(
                "Give one or more run folders, or their parent, and perhaps output=FILE. There are no other keys."
            )
        print(f"Wrote {api.write_report(*folders, *named, output=output)}")

    return cli.run_command(__doc__, report, [word for word in arguments if word not in folders], list_keys=False)


if __name__ == "__main__":
    sys.exit(main())
