"""Keeps the keyword spellings that the manual of release 0.1.0 shows."""

from collections.abc import Callable
from functools import wraps


def accept_keyword_alias[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Accept `folder=` as another spelling of the parameter `directory`."""

    @wraps(function)
    def call_function(*args: P.args, **kwargs: P.kwargs) -> R:
        if "folder" in kwargs:
            kwargs["directory"] = kwargs.pop("folder")
        return function(*args, **kwargs)

    return call_function
