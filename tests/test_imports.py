"""Imports point one way, and PyTorch stays out of the base install."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import polypsight

SOURCE_DIRECTORY = Path(polypsight.__file__).parent
# Beside `core`. docs/development.md has the same table.
ALLOWED_IMPORTS = {
    "core": "",
    "media": "",
    "field_of_view": "",
    "metrics": "",
    "tracking": "",
    "formats": "media",
    "networks": "formats",
    "inference": "formats field_of_view networks",
    "datasets": "media field_of_view formats",
    "pipeline": "media formats field_of_view inference tracking",
    "evaluation": "datasets formats metrics pipeline media field_of_view",
    "reports": "media formats",
    "exports": "media formats datasets",
    "review": "pipeline formats reports media tracking",
    "training": "networks datasets inference metrics media formats field_of_view",
    "experiments": "training evaluation reports exports datasets formats inference "
    "networks media metrics field_of_view",
}
PYTORCH_MODULES = ("networks", "training", "experiments", "inference.torch_backend")
TRAIN_EXTRA = {"torch", "torchvision", "timm", "accelerate", "onnx"}


def find_imports(path):
    """Yield the dotted name of everything that a file imports, inside functions too."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


IMPORTS = {
    ".".join(path.relative_to(SOURCE_DIRECTORY).with_suffix("").parts): set(find_imports(path))
    for path in SOURCE_DIRECTORY.glob("*/**/*.py")
}


def test_the_rules_cover_every_package_and_have_no_cycle():
    sorter = TopologicalSorter({name: allowed.split() for name, allowed in ALLOWED_IMPORTS.items()})
    assert set(sorter.static_order()) == {module.split(".")[0] for module in IMPORTS} - {"cli"}


@pytest.mark.parametrize("package", ALLOWED_IMPORTS)
def test_a_package_imports_exactly_the_packages_listed(package):
    names = (
        name
        for module, names in IMPORTS.items()
        if module.startswith(f"{package}.")
        for name in names
    )
    packages = {name.split(".")[1] for name in names if name.startswith("polypsight.")}
    assert packages - {"core", package} == set(ALLOWED_IMPORTS[package].split()) - {"core"}


def test_modules_have_no_import_cycle():
    def find_module(name):
        candidates = (name, name.rpartition(".")[0], f"{name.rpartition('.')[0]}.__init__")
        return next((module for module in candidates if module in IMPORTS), None)

    graph = {
        module: {
            find_module(name.removeprefix("polypsight."))
            for name in names
            if name.startswith("polypsight.")
        }
        for module, names in IMPORTS.items()
    }
    assert set(TopologicalSorter(graph).static_order()) - {None} == IMPORTS.keys()


def test_only_the_listed_modules_import_pytorch_or_a_network():
    for module, names in IMPORTS.items():
        if not module.startswith(PYTORCH_MODULES):
            assert not TRAIN_EXTRA & {name.split(".")[0] for name in names}, module
            networks = {name for name in names if name.startswith("polypsight.networks.")}
            assert networks <= {"polypsight.networks.NETWORKS"}, module
