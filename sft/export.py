"""Writes a run's checkpoint for serving, then reads it back and compares logits.

usage: python -m sft.export run=DIR output=DIR [key=value ...]

  step=N|best|last       the checkpoint; the last, unless the run stopped early or has a best_metric
  format=transformers    or gguf, for llama.cpp and Ollama; or maxtext, for its load_parameters_path
  quantization=f32       for gguf: f32, f16, bf16, q8_0 or q4_0
  scan_layers=true       for maxtext: false writes each layer by itself
  merge=false            write a LoRA run's PEFT adapter, not a whole model
  weight_dtype=bfloat16  round the weights to this, or to float16
  hub_repo=OWNER/NAME    also upload it, privately unless hub_private=false
  overwrite=false        replace an earlier export

The model and sharding keys of `sft train --help` work too.

example: python -m sft.export run=runs/first step=best output=tuned format=gguf quantization=q8_0"""

import sys
from collections.abc import Sequence
from typing import Any

from sft import cli
from sft.errors import UserError
from sft.exporters.request import Request
from sft.jobs import launch


def export(keys: dict[str, Any]) -> None:
    if not (keys.get("run") and keys.get("output")):
        raise UserError("Set run= to a run folder, and output= to the folder to write.")
    (run, step), output = cli.take_run(keys), keys.pop("output")
    assert run
    merge, overwrite, is_private, scan_layers = (
        cli.take_option(keys, key, cli.BOOLEANS, default)
        for key, default in {"merge": True, "overwrite": False, "hub_private": True, "scan_layers": True}.items()
    )
    dtype = keys.pop("weight_dtype", keys.pop("dtype", None))
    format, quantization = keys.pop("format", None), keys.pop("quantization", None)
    request = Request.of(format, merge, dtype and dtype.lower(), quantization, scan_layers)
    hub_repo = keys.pop("hub_repo", None)
    done = launch.export(run, step, output, request, keys, overwrite, hub_repo, is_private)
    checked = "" if done.gap is None else f" Read back, its logits are within {done.gap:.2g} of the run's."
    print(f"Wrote {output}.{checked}", *done.notes, sep="\n")


def main(arguments: Sequence[str] | None = None) -> int:
    return cli.run_command(__doc__, export, arguments, list_keys=False)


if __name__ == "__main__":
    sys.exit(main())
