"""Errors that name their remedy: a parameter, in the syntax of each interface, or an extra."""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple


class Parameter(NamedTuple):
    """A parameter in a message, with the value to suggest for it, if any."""

    name: str
    value: Any = ...

    def __str__(self) -> str:
        return self.name if self.value is ... else f"{self.name}={self.value!r}"


class InputError(ValueError):
    """Invalid input. The arguments are the parts of the message: text, a `Parameter` or an error.

    >>> str(InputError("Set ", Parameter("nodata", -9999), "."))
    'Set nodata=-9999.'
    """

    def format_message(self, format_parameter: Callable[[Parameter], str]) -> str:
        """Return the message, with each parameter as `format_parameter` writes it."""

        def format_part(part: Any) -> str:
            if isinstance(part, InputError):
                return part.format_message(format_parameter)
            return format_parameter(part) if isinstance(part, Parameter) else str(part)

        return "".join(map(format_part, self.args))

    def __str__(self) -> str:
        return self.format_message(str)


def import_optional(module_name: str, extra: str) -> Any:
    """Import a module that the package's `extra` installs."""
    try:
        return importlib.import_module(module_name)
    except ImportError as error:
        raise ImportError(f"This needs {module_name}: pip install 'skconv[{extra}]'.") from error
