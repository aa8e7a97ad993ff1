"""A sweep's axes: the keys that take one value, and are given a list."""

import types
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from sft.config.files import parse_yaml
from sft.config.load import FIELDS, flatten
from sft.errors import UserError


def find_axes(keys: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Each axis and its values, as they were given. A number or a choice can be one; a path or a text may hold `[`."""
    axes = {}
    for key, value in flatten(keys).items():
        if key not in FIELDS or not _is_number_or_choice(FIELDS[key].annotation):
            continue
        if isinstance(value, str) and value.lstrip().startswith("["):
            value = parse_yaml(value, key)
        elif not isinstance(value, str) and hasattr(value, "tolist"):
            value = value.tolist()  # From NumPy, such as `logspace`.
        if isinstance(value, Iterable) and not isinstance(value, str | Mapping):
            axes[key] = list(value)
            if not axes[key]:
                raise UserError(f"{key}=[] has no value to try. List some, or leave the key out.")
    return axes


def _is_number_or_choice(annotation: Any) -> bool:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _is_number_or_choice(arguments[0])
    if origin in (Union, types.UnionType):
        return all(map(_is_number_or_choice, arguments))
    return origin is Literal or annotation in (int, float, bool, types.NoneType)
