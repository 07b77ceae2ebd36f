"""Resolve and build the components that recipes name: networks, losses and optimisers."""

import pkgutil
from collections.abc import Mapping
from typing import Any

from torch import nn, optim

from polypsight.core.errors import RecipeError, format_error, format_unknown_name


def resolve_component(kind: str, name: str, registry: Mapping[str, str]) -> type:
    """Return the class for `name`, which is a key of `registry` or a `module:Class` path.

    `kind` is "network", "loss" or "optimiser", and selects the required base class.
    """
    import_path = registry.get(name.lower(), name)
    if ":" not in import_path:
        raise RecipeError(format_unknown_name(kind, name, registry) + ", or give module:Class")
    try:
        component = pkgutil.resolve_name(import_path)
    except (ImportError, AttributeError, ValueError) as error:
        raise RecipeError(f"cannot import the {kind} '{name}': {format_error(error)}") from error
    # Untrusted model cards contain recipes, so a recipe must not reach an arbitrary callable.
    base_class = optim.Optimizer if kind == "optimiser" else nn.Module
    if not (isinstance(component, type) and issubclass(component, base_class)):
        raise RecipeError(f"the {kind} '{name}' is not a subclass of torch's {base_class.__name__}")
    return component


def build_component(
    kind: str, name: str, registry: Mapping[str, str], options: dict[str, Any]
) -> Any:
    """Instantiate the class from `resolve_component`, with `options` as keyword arguments."""
    component = resolve_component(kind, name, registry)
    try:
        return component(**options)
    except (TypeError, ValueError, RuntimeError, OSError, AttributeError) as error:
        raise RecipeError(f"cannot build the {kind} '{name}': {format_error(error)}") from error
