"""Adding to a chat template's source, so that a run's choices travel with its tokenizer to any server."""

import json
from collections.abc import Callable, Mapping
from typing import Any


def with_defaults(template: Any, variables: Mapping[str, Any]) -> Any:
    """Sets `variables` at the top of the template. A caller that passes one still overrides it."""
    lines = [
        f"{{%- if {k} is not defined %}}{{%- set {k} = {_literal(v)} %}}{{%- endif %}}" for k, v in variables.items()
    ]
    # The empty expression keeps Jinja from trimming a newline at the template's own start.
    opening = "".join(lines) + "{{- '' }}"
    return _each(template, lambda text: text if text.startswith(opening) else opening + text)


def with_constant(template: Any, name: str, value: Any) -> Any:
    """Fixes a variable, if the template uses it, whatever a caller passes."""
    opening = f"{{%- set {name} = {_literal(value)} %}}{{{{- '' }}}}"
    return _each(template, lambda text: opening + text if name in text else text)


def with_generation_prompt(template: Any, header: str) -> Any:
    ending = f"{{% if add_generation_prompt %}}{{{{ {_literal(header)} }}}}{{% endif %}}"
    # Jinja drops one newline at a template's end, which would no longer be the end.
    return _each(template, lambda text: text.removesuffix("\n") + "{{ '' }}" + ending)


def with_flat_contents(template: Any, image: str) -> Any:
    """Lets a template that takes only text take typed parts. `image` is the text for an image."""
    opening = (
        "{%- set flat = namespace(turns=[]) %}{%- for turn in messages %}"
        "{%- if turn['content'] is sequence and turn['content'] is not string %}{%- set text %}"
        f"{{%- for part in turn['content'] %}}{{{{- part['text'] if part['type'] == 'text' else {_literal(image)} }}}}"
        "{%- endfor %}{%- endset %}{%- set flat.turns = flat.turns + [dict(turn, content=text)] %}"
        "{%- else %}{%- set flat.turns = flat.turns + [turn] %}{%- endif %}"
        "{%- endfor %}{%- set messages = flat.turns %}{{- '' }}"
    )
    return _each(template, lambda source: opening + source)


def with_system_prompt(template: Any, text: str, folds: bool, as_parts: bool = False) -> Any:
    """Gives a conversation with no system turn this one. With `folds`, it goes into the first user turn instead."""
    if folds:
        joined = _literal(text + "\n\n")
        turns = f"[{{'role': 'user', 'content': {joined} + messages[0]['content']}}] + messages[1:]"
    else:
        content = _literal([{"type": "text", "text": text}] if as_parts else text)
        turns = f"[{{'role': 'system', 'content': {content}}}] + messages"
    opening = f"{{%- if messages[0]['role'] != 'system' %}}{{%- set messages = {turns} %}}{{%- endif %}}{{{{- '' }}}}"
    return _each(template, lambda source: opening + source)


def _each(template: Any, change: Callable[[str], str]) -> Any:
    """A tokenizer has one template, or several by name."""
    return {name: change(text) for name, text in template.items()} if isinstance(template, dict) else change(template)


def _literal(value: Any) -> str:
    """A JSON value in Jinja's syntax. Text is quoted, so it is never run."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)
