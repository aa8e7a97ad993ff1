"""What `streaming=true` needs, and what cannot go with it."""

from collections.abc import Iterator, Mapping
from typing import Any

from sft.config.schema import Config
from sft.errors import UserError


def check_can_stream(config: Config, data: Mapping[str, Any]) -> None:
    """For a job that trains. `data` is what was given from Python, by key."""
    if not config.streaming:
        return
    if config.samples:
        key = "reward" if config.reward else "distill_on_policy"
        raise UserError(f"{key} and streaming cannot be used together. Give only one.")
    if not config.steps:
        raise UserError("streaming=true needs steps, since the length of the data is not known. Set steps.")
    if config.eval_holdout_fraction:
        raise UserError("eval_holdout_fraction needs all rows first, which streaming=true avoids. Set eval_file.")
    if config.use_dpo and config.dpo.algo == "dpo":
        raise UserError(
            "DPO scores all pairs with its reference model first, which streaming=true avoids. Leave streaming out, "
            "or set dpo.algo=orpo, which has no reference."
        )
    if isinstance(data.get("train_file"), Iterator):
        raise UserError(
            "train_file is an iterator, which streaming=true could not read again for a second epoch or a resume. "
            "Give a datasets.IterableDataset, as IterableDataset.from_generator makes one."
        )
