"""What every command shares: `--help`, logging to stderr, and exit codes."""

import errno
import gc
import io
import json
import logging
import os
import re
import signal
import sys
import textwrap
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from tqdm import tqdm

from sft.config import Config, parse_arguments
from sft.config.load import FIELDS
from sft.config.schema import SAMPLING_KEYS, Step
from sft.errors import Interrupted, RunFailed, UserError, printable
from sft.process import GPU_MEMORY_FRACTION, end_on_sigterm_in_container, unless_closed
from sft.storage.stored import StoredRun, read_settings_file

BOOLEANS = {"true": True, "false": False}


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        _tell(prefix + record.getMessage())


def _tell(text: str) -> None:
    with unless_closed(2):
        tqdm.write(printable(text), file=sys.stderr)  # Keeps a progress bar below the text.
        sys.stderr.flush()


def run_command(
    usage: str | None,
    command: Callable[[dict[str, Any]], None],
    arguments: Sequence[str] | None,
    list_keys: bool = True,
) -> int:
    """Calls `command` with the keys of the command line, and returns the exit code."""
    if arguments is None:
        arguments = sys.argv[1:]
        if sys.stderr is None:
            # Started with stderr closed. The next file to be opened would take its descriptor, and get its output.
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            sys.stderr = os.fdopen(2, "w")
        # The process is ours alone and needs no PyTorch, which takes seconds and hundreds of MiB to import.
        os.environ.setdefault("USE_TORCH", "0")
        end_on_sigterm_in_container()
        gc.set_threshold(50_000)  # Importing and tracing make millions of objects, which the default scans every 700.
        # JAX refuses this setting beside its older name.
        if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:
            os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", str(GPU_MEMORY_FRACTION))
    if {"--help", "-h"} & set(arguments):
        command, arguments = lambda keys: print(usage, *(_key_help() if list_keys else ()), sep="\n", flush=True), []
    # transformers is used for tokenizers only, and would otherwise advise installing PyTorch.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # As stderr does, for a locale that lacks some characters.
    logger, handler = logging.getLogger("sft"), _Stderr()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False  # absl puts a handler of its own on the root logger.
    try:
        command(parse_arguments(arguments, read_settings_file))
    except (UserError, RunFailed) as error:
        _tell(f"error: {error}")
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt as error:
        _tell(str(error) or "Stopped.")
        return 128 + (error.signal_number if isinstance(error, Interrupted) else signal.SIGINT)
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python would try stdout again on the way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except OSError as error:
        if not error.filename:
            raise
        _tell(f"error: {error.filename}: {error.strerror}. Mend that, and run the command again.")
        return 1 if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EIO) else 2
    finally:
        logger.removeHandler(handler)
        logger.propagate = True
    return 0


def start_of_command() -> float:
    """As a `time.perf_counter()`. A fresh process has only started Python and imported, which is all CPU time."""
    return time.perf_counter() - (0 if "jax" in sys.modules else time.process_time())


def key_groups() -> dict[str, list[tuple[str, str, str]]]:
    """Each group's title, and the name, default and meaning of its keys."""

    def default(key: str) -> str:
        value = FIELDS[key].default
        if FIELDS[key].is_required() or value in (None, ()):
            return ""
        return str(value).lower() if isinstance(value, bool) else str(value)

    return {
        str(group.__doc__): [
            (key, default(key), str(field.description))
            for key, field in FIELDS.items()
            if key.partition(".")[0] in getattr(group, "model_fields")  # noqa: B009 (untyped)
        ]
        for group in reversed(Config.__bases__)
    }


def take_option(keys: dict[str, Any], name: str, kind: Callable[[str], Any] | Mapping[str, Any], default: Any) -> Any:
    """Takes out a key that belongs to one command. `kind` converts it, or lists the choices."""
    if name not in keys:
        return default
    value = keys.pop(name)
    try:
        return kind[value.lower()] if isinstance(kind, Mapping) else kind(value)
    except (KeyError, ValueError, TypeError) as error:
        expected = " or ".join(kind) if isinstance(kind, Mapping) else f"a value of type {kind.__name__}"
        raise UserError(f"{name}={value}: expected {expected}.") from error


def take_run(keys: dict[str, Any]) -> tuple[StoredRun | None, Step]:
    """Takes out `run=` and its `step=`, if given."""
    return StoredRun.open(keys.pop("run")) if "run" in keys else None, take_step(keys)


def take_step(keys: dict[str, Any]) -> Step:
    if (step := str(keys.pop("step")).lower() if "step" in keys else None) is None or step in ("best", "last"):
        return step
    if not step.isdecimal():
        raise UserError(f"step={step}: expected a number, best or last.")
    return int(step)


def take_sampling(keys: dict[str, Any]) -> dict[str, Any]:
    """Takes out the sampling keys that are given. `Sampling` checks their values."""
    kinds = {"temperature": float, "top_p": float, "stop": _stop_texts, "logprobs": _boolean_or_number}
    return {key: take_option(keys, key, kinds.get(key, int), None) for key in SAMPLING_KEYS if key in keys}


def answer_file(job: Callable[..., int], keys: dict[str, Any]) -> None:
    """Runs predict's or sample's job, which returns how many rows it wrote."""
    if not keys.get("input_file") or not keys.get("output"):
        raise UserError("Set input_file= to the file to answer, and output= to the file to write.")
    input_file, output = keys.pop("input_file"), keys.pop("output")
    options = take_sampling(keys) | {"overwrite": take_option(keys, "overwrite", BOOLEANS, False)}
    run, step = take_run(keys)
    count = job(run, step, input_file, output, keys | options)

    from sft.sharding.hosts import is_leader

    if is_leader():
        print(f"Wrote {count:,} rows to {output}")


def _stop_texts(value: Any) -> Any:
    """One text, or a JSON list of texts. A text such as `[END]` is no such list."""
    if not (isinstance(value, str) and re.fullmatch(r'\[\s*".*"\s*\]', value, re.DOTALL)):
        return value
    try:
        return json.loads(value, strict=False)
    except json.JSONDecodeError as error:
        raise UserError(f"stop={value}: not a JSON list of texts: {error}.") from error


def _boolean_or_number(value: Any) -> Any:
    text = str(value).lower()
    return int(text) if text.isdecimal() else BOOLEANS.get(text, value)


def _key_help() -> Iterator[str]:
    for title, keys in key_groups().items():
        yield f"\n{title}"
        for key, default, meaning in keys:
            yield textwrap.fill(
                meaning, 120, initial_indent=f"  {key}={default} ".ljust(44), subsequent_indent=" " * 44
            )
