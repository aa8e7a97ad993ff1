"""A loaded model, and the calls that load one for a single job."""

import os
from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Any, overload

from sft.config.load import flatten, read_list
from sft.config.objects import name_rewards
from sft.config.schema import SAMPLING_KEYS, ModelKeys, ShardingKeys, Step
from sft.errors import UserError, did_you_mean
from sft.jobs import launch
from sft.metrics.rewards import Rewards
from sft.storage.stored import StoredRun

if TYPE_CHECKING:
    from sft.inference.model import LoadedModel


Messages = list[dict[str, Any]]
READING_KEYS = ("data_encoding", "skip_bad_rows", "train_data_columns", "train_image_column", "prompt_template")
# The keys of one call to a loaded model. Any other key says what to load.
CALL_KEYS = (*SAMPLING_KEYS, *READING_KEYS, "tools", "input_column", "output_column", "overwrite")

SAMPLE_KEYS = (*(key for key in CALL_KEYS if key not in ("stop", "logprobs", "output_column")), "reward", "keep")


class Model:
    """A model that stays in memory. `load` returns one."""

    def __init__(self, model: "LoadedModel", keys: Mapping[str, Any]) -> None:
        self._model = model
        self._keys = {"system_prompt" if key == "system" else key: value for key, value in keys.items()}

    def __repr__(self) -> str:
        if checkpoint := self._model.checkpoint:
            return f"Model({str(checkpoint.run.folder.location)!r}, step={checkpoint.step})"
        return f"Model({self._model.settings.config.model!r})"

    @overload
    def generate(self, prompt: Any, *, n: int, **keys: Any) -> list[Any]: ...
    @overload
    def generate(self, prompt: str, **keys: Any) -> str: ...
    @overload
    def generate(self, prompt: list[str] | list[Messages], **keys: Any) -> list[str]: ...
    @overload
    def generate(self, prompt: Any, **keys: Any) -> Any: ...
    def generate(
        self, prompt: Any, *, system: str | None = None, tools: Any = None, input_column: str | None = None, **keys: Any
    ) -> Any:
        """The reply to a text or a list of messages, or the replies to a list of those or to rows of data.

        Each reply is a `str` with a `finish_reason` ("stop", or "length" if it was cut off), its `logprobs`, and the
        `message` that `chat` would return. Rows are a list of dicts, a DataFrame or a `datasets.Dataset`, and are read
        as `predict` reads them.

        Args:
            system: A system prompt, in place of the run's.
            tools: Tool definitions in OpenAI's shape or any other that training reads, or a JSON file of them.
            **keys: `max_new_tokens`; `temperature` (0, greedy), and with it `top_p`, `top_k` and `seed`; `stop`, a text
                or a list of texts; `logprobs`, True or a number of likeliest tokens; and `n`, which makes each reply a
                list of that many.
        """
        from sft.inference.predict import Task, generate

        sampling = _only(keys, SAMPLING_KEYS)
        return generate(self._model, Task(prompt, sampling, system=system, input_column=input_column, tools=tools))

    @overload
    def chat(self, messages: Messages, *, n: int, **keys: Any) -> Messages: ...
    @overload
    def chat(self, messages: Messages, *, n: None = None, **keys: Any) -> dict[str, Any]: ...
    def chat(self, messages: Messages, *, system: str | None = None, tools: Any = None, **keys: Any) -> Any:
        """The next message of a conversation, which can be appended to it. With `n`, a list of that many.

        It has `role`, `content`, `reasoning_content`, `finish_reason`, and `tool_calls`, whose `function.arguments` are
        dicts. Takes the keys of `generate`.
        """
        from sft.inference.model import read_tools_key

        if not (isinstance(messages, list | tuple) and messages and all(isinstance(x, dict) for x in messages)):
            raise UserError('messages must be a list of turns, such as [{"role": "user", "content": "Hi"}].')
        replies = self._model.replies([messages], system, read_tools_key(tools), _only(keys, SAMPLING_KEYS))
        return replies[0].message if keys.get("n") is None else [reply.message for reply in replies]

    def predict(self, input_file: Any, output: str | os.PathLike[str], **keys: Any) -> int:
        """Writes each row of `input_file` to `output` with its `prediction`, and returns how many there are.

        `input_file` is anything that `finetune` takes as `train_file`. Takes the keys of `generate`, and
        `output_column`, `overwrite` and `skip_bad_rows`. If it is stopped, the same call goes on.
        """
        from sft.inference.predict import Task, predict

        _only(keys, (*CALL_KEYS, "system"))
        sampling, reading = take_keys(keys, SAMPLING_KEYS), take_keys(keys, READING_KEYS)
        return predict(self._model, Task(input_file, sampling, reading, **keys), os.fspath(output))

    def sample(self, input_file: Any, output: str | os.PathLike[str], **keys: Any) -> int:
        """Draws `n` replies (8) to each row, writes those to keep as training data, and returns how many rows that is.

        Takes `input_file` and the other keys as `predict` does, but `temperature` is 1 unless it is given.

        Args:
            reward: A built-in score's name, "file.py:function", a function with TRL's signature, or a list of those.
            keep: "best", which is the default with a reward; "all"; or "pairs" of the best and the worst, for DPO.
        """
        from sft.inference.predict import Task
        from sft.inference.rejection import sample

        _only(keys, (*SAMPLE_KEYS, "system"))
        entries, functions = name_rewards(keys.pop("reward", None))
        rewards, keep = Rewards(read_list("reward", entries), functions), keys.pop("keep", None)
        sampling = {"n": 8, "temperature": 1.0} | {
            k: x for k, x in take_keys(keys, SAMPLING_KEYS).items() if x is not None
        }
        task = Task(input_file, sampling, take_keys(keys, READING_KEYS), **keys)
        return sample(self._model, task, os.fspath(output), rewards, keep)

    def evaluate(self, **keys: Any) -> dict[str, float]:
        """The `eval/*` values. `keys` name the data and the scores, as in `eval_file=`; a run's own by default.

        `output=` names a file that also gets each row's loss, answer and scores, and `overwrite=True` replaces it.
        """
        for key in flatten(keys):
            if key.partition(".")[0] in {*ModelKeys.model_fields, *ShardingKeys.model_fields, "step"}:
                raise UserError(f"{key} says what to load, so give it to sft.load.")
        checkpoint = self._model.checkpoint
        if checkpoint is None:
            return launch.evaluate(None, None, self._keys | keys, self._model)
        # The checkpoint is named by its run, whether that was given as `model` or not.
        own = {key: value for key, value in self._keys.items() if key != "revision" and key != "model"}
        moved = {"model": self._model.settings.given["model"]} if "model" in self._model.settings.given else {}
        return launch.evaluate(checkpoint.run, checkpoint.step, own | moved | keys, self._model)


def predict_once(
    run: StoredRun | None, step: Step, input_file: Any, output: str | os.PathLike[str], keys: dict[str, Any]
) -> int:
    options = take_keys(keys, CALL_KEYS)
    with launch.model_on_all_hosts(run, step, keys) as model:
        return Model(model, keys).predict(input_file, output, **options)


def sample_once(
    run: StoredRun | None, step: Step, input_file: Any, output: str | os.PathLike[str], keys: dict[str, Any]
) -> int:
    options = take_keys(keys, (*CALL_KEYS, *SAMPLE_KEYS))
    with launch.model_on_all_hosts(run, step, keys) as model:
        return Model(model, keys).sample(input_file, output, **options)


def take_keys(keys: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Takes these keys out of `keys`."""
    return {name: keys.pop(name) for name in names if name in keys}


def _only(keys: Mapping[str, Any], names: Collection[str]) -> Mapping[str, Any]:
    for key in keys.keys() - set(names):
        raise UserError(f"{key} is no key of this call.{did_you_mean(key, names)} Give the model's keys to sft.load.")
    return keys
