"""Whether shared prefixes pay on a TPU, where splash must read a trie's mask from memory and computes any other."""

import logging

from sft.data.prepare import Data
from sft.setup.resolve import revise
from sft.setup.run_spec import RunSpec
from sft.storage.stored import StoredRun

log = logging.getLogger(__name__)

# Reading the mask takes about as long as attention's arithmetic, which is about this share of a step.
LEAST_SAVED_SHARE = 0.1


def is_left_to_the_data(spec: RunSpec, run: StoredRun | None) -> bool:
    """A run that has begun keeps its rows. So do pairs and sampled groups, which always share their prompt."""
    config, queries = spec.config, spec.longest_row // spec.train_layout.ways("activation_length")
    is_open = "share_prefixes" not in spec.settings.origins and not (run and run.last_step)
    is_open = is_open and not (config.use_dpo or config.samples)
    return is_open and config.shares_prefixes and spec.options.kernel.name(queries) == "splash"


def saved_share(data: Data) -> float:
    """The share of the first split's tokens that need not be computed."""
    split = data.splits[0]
    return float(1 - split.rows.tokens / split.examples.index["length"][split.rows.examples].sum())


def turned_off(spec: RunSpec, saved: float) -> RunSpec:
    log.info("share_prefixes is off: it would save %.0f%% of the tokens, too few to pay on a TPU.", 100 * saved)
    return revise(spec, {"share_prefixes": False})
