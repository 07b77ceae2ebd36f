"""Exceptions with a one-line message for the user, which names the file and the cause."""

from collections.abc import Iterable


class PolypsightError(Exception):
    """An error that the user can correct. The command line prints it without a traceback."""


class InputError(PolypsightError):
    """An invalid or unreadable image, video, dataset or table."""


class DamagedInputError(InputError):
    """A recording that was only partly decoded. Raised after its readable frames."""


class LimitError(InputError):
    """An input that exceeds a size limit."""


class ModelError(PolypsightError):
    """A model directory that cannot be loaded or run."""


class RecipeError(PolypsightError):
    """A recipe that cannot be parsed or built."""


class OutputError(PolypsightError):
    """An output path that cannot be written, or not without overwriting other data."""


def format_unknown_name(kind: str, name: str, valid_names: Iterable[str]) -> str:
    """Return the error message for a `name` that is not in `valid_names`."""
    return f"unknown {kind} '{name}'; choose from {', '.join(sorted(valid_names))}"


def format_error(error: BaseException) -> str:
    """Return the first line of an exception's message, without the path that `OSError` appends."""
    message = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return message.strip().splitlines()[0]
