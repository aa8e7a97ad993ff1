"""`formatting_func_path`: the user's function that rewrites each record, called as MaxText calls it."""

import functools
import json
from collections.abc import Callable, Mapping
from typing import Any

from sft.config.code import load_names
from sft.config.schema import DataKeys
from sft.config.text import read_text
from sft.errors import UserError
from sft.rendering.conversation import BadRow

# MaxText's tutorials name this function of its own, which cannot be installed beside this tool.
MATH_QA = "input_pipeline.instruction_data_processing.math_qa_formatting"

Formatter = Callable[[dict[str, Any]], Any]


def load_formatter(config: DataKeys) -> Formatter | None:
    """The function, with `formatting_func_kwargs` bound. Their `template_path` becomes `template_config`."""
    if not (path := config.formatting_func_path):
        return None
    source, _, name = path.rpartition(":" if ":" in path else ".")
    if not source or name == "py":
        raise UserError(f"formatting_func_path={path} names no function. Write file.py:function or module.function.")
    is_maxtexts = path.lower() == f"maxtext.{MATH_QA}"
    function = question_and_answer if is_maxtexts else load_names("formatting_func_path", source).get(name)
    if not callable(function):
        raise UserError(f"formatting_func_path: {source} has no function {name}.")
    arguments = dict(config.formatting_func_kwargs or {})
    if template_path := arguments.pop("template_path", None):
        try:
            arguments["template_config"] = json.loads(read_text(str(template_path), encoding_key=None))
        except ValueError as error:
            raise UserError(f"formatting_func_kwargs: {template_path} is not valid JSON: {error}.") from error
    return functools.partial(function, **arguments)


def format_record(formatter: Formatter, record: Any) -> tuple[Any, tuple[str, ...]]:
    """The rewritten record, and the columns to read from it. One with no `messages` may have any known shape."""
    if not isinstance(record, Mapping):
        return record, ()  # Reading refuses it.
    try:
        result = formatter(dict(record))
    except Exception as error:  # The user's code may raise anything.
        raise BadRow(f"the function of formatting_func_path raised {error!r}.") from error
    if not isinstance(result, Mapping):
        raise BadRow(f"the function of formatting_func_path must return a dict, not {type(result).__name__}.")
    return result, ("messages",) if "messages" in result else ()


def question_and_answer(record: dict[str, Any], template_config: Mapping[str, str] | None = None) -> dict[str, Any]:
    """Puts `question` and `answer` into templates. A separator cuts the latter into `reasoning` and `answer`."""
    templates, question, answer = template_config or {}, str(record["question"]), str(record["answer"])
    if template := templates.get("PROMPT_TEMPLATE"):
        question = template.format(question=question.strip())
    if template := templates.get("COMPLETION_TEMPLATE"):
        if not (separator := templates.get("REASONING_ANSWER_SEPARATOR")):
            answer = template.format(answer=answer.strip())
        elif separator in answer:
            reasoning, _, final = answer.rpartition(separator)
            answer = template.format(reasoning=reasoning.strip(), answer=final.strip())
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}
