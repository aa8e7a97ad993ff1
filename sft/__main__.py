"""The `sft` command: `sft train ...` is `python -m sft.train ...`."""

import importlib
import sys
from collections.abc import Sequence

import sft
from sft.errors import did_you_mean

COMMANDS = ("preview", "plan", "train", "sweep", "runs", "evaluate", "report")
COMMANDS += ("generate", "chat", "predict", "sample", "serve", "export")


def main(arguments: Sequence[str] | None = None) -> int:
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if name in COMMANDS:
        if arguments is None:
            del sys.argv[1]
        return importlib.import_module(f"sft.{name}").main(None if arguments is None else rest)
    if name == "--version":
        print(f"sft-jax {sft.__version__}")
    elif name in ("--help", "-h", "help"):
        print("usage: sft COMMAND [file.yml] [key=value ...]    Each command has --help.\n")
        for command in COMMANDS:
            print(f"  {command:<10}{str(importlib.import_module(f'sft.{command}').__doc__).splitlines()[0]}")
    else:
        print(f"error: {name} is not one of {', '.join(COMMANDS)}.{did_you_mean(name, COMMANDS)}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
