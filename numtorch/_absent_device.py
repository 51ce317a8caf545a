"""What a kind of device answers when there is none of it."""

from collections.abc import Callable
from typing import Any, NoReturn


def _answering(name: str, answer: Callable[[], Any]) -> Callable[..., Any]:
    def function(*args: Any, **kwargs: Any) -> Any:
        return answer()

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"Always {answer()!r}, as there is no such device."
    return function


def _refusing(kind: str, name: str, error: type[Exception]) -> Any:
    def function(*args: Any, **kwargs: Any) -> NoReturn:
        raise error(f"{kind}.{name}(): numtorch has no back end for {kind}. Ask {kind}.is_available() first.")

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"Raises {error.__name__}, as there is no such device."
    return type(name, (), {"__init__": function, "__doc__": function.__doc__}) if name[0].isupper() else function


def members(kind: str, answers: dict[Any, str], errors: dict[type[Exception], str]) -> dict[str, Any]:
    """The names of a device's module. `answers` is keyed by the type whose empty value its functions return."""
    found = {name: _answering(name, answer) for answer, names in answers.items() for name in names.split()}
    found |= {name: _refusing(kind, name, error) for error, names in errors.items() for name in names.split()}
    for each in found.values():
        each.__module__ = f"numtorch.{kind}"
    return found | {"__all__": sorted(found)}
