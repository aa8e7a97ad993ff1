"""A user's Python code: loading it, and digests by which a run can tell that it has been edited."""

import functools
import hashlib
import importlib
import inspect
import re
import runpy
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any

import numpy as np

from sft.errors import UserError

LIBRARY_FOLDERS = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


def load_names(key: str, source: str) -> dict[str, Any]:
    """What the user's file or module defines. `key` is the one that names it."""
    try:
        return runpy.run_path(source) if source.endswith(".py") else vars(importlib.import_module(source))
    except Exception as error:  # The user's code may raise anything.
        raise UserError(f"{key}: cannot load {source}: {error!r}") from error


def code_digest(value: Any) -> str:
    """Covers the code, and the attributes, defaults, closures and globals that it uses, but not its libraries.

    Comments and line numbers change nothing. Another minor version of Python does.
    """
    return hashlib.sha256("\n".join(_describe(value, {})).encode(errors="backslashreplace")).hexdigest()[:16]


def _describe(value: Any, seen: dict[int, Any]) -> Iterator[str]:
    if isinstance(value, str | bytes | int | float | complex | None):
        yield repr(value)
        return
    if id(value) in seen:
        return
    seen[id(value)] = value  # Kept alive, so that no later object takes its id.
    yield type(value).__name__
    for part in _parts(value):
        yield from _describe(part, seen)


def _parts(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return [*value.keys(), *value.values()]
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(map(code_digest, value))
    if isinstance(value, re.Pattern):
        return [value.pattern, value.flags]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if isinstance(value, property):
        return [value.fget]
    if inspect.ismodule(value):
        return [value.__name__]
    if hasattr(value, "__wrapped__"):
        return [value.__wrapped__]
    if inspect.isfunction(value):
        return [value.__qualname__] if _is_library(value) else _function_parts(value)
    if inspect.isclass(value):
        members = {name: x for name, x in vars(value).items() if not name.startswith(("__", "_abc")) or callable(x)}
        return [value.__qualname__] if _is_library(value) else [value.__bases__, members]
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        return array.tolist() if array.dtype == object and array.ndim else [array.tobytes()]
    return [] if _is_library(type(value)) else [type(value), getattr(value, "__dict__", None)]


def _function_parts(function: Any) -> list[Any]:
    used = {name: function.__globals__[name] for name in _names(function.__code__) if name in function.__globals__}
    closure = inspect.getclosurevars(function).nonlocals
    return [function.__code__, function.__defaults__, function.__kwdefaults__, closure, used]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _is_library(value: Any) -> bool:
    name = value.__module__ or ""
    module = sys.modules.get(name)
    # Code from `exec` or `runpy` names a module that does not hold it.
    if name == "__main__" or not hasattr(module, value.__qualname__.partition(".")[0]):
        return False
    file = getattr(module, "__file__", None) or ""
    return name.partition(".")[0] in ("sft", *sys.stdlib_module_names) or file.startswith(LIBRARY_FOLDERS)
