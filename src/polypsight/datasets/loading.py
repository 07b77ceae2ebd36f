"""Load a dataset on disk as a list of samples."""

from functools import partial
from pathlib import Path

from polypsight.core.errors import InputError, format_error
from polypsight.datasets import discovery
from polypsight.datasets.directory_tree import DirectoryTree, normalise_path
from polypsight.datasets.manifest import find_manifest, read_manifest, read_scene_manifest
from polypsight.datasets.metadata import complete_metadata, parse_split_name
from polypsight.datasets.pairing import is_image_directory
from polypsight.datasets.sample import DatasetContents, Sample
from polypsight.media.filesystem import IMAGE_SUFFIXES, list_directory

_SCENE_MANIFEST_NAME = "scenes.csv"


def load_samples(path: Path) -> list[Sample]:
    """Return every frame that has an image. `path` is a directory, a manifest or a COCO file."""
    contents = scan_dataset(path)
    contents.raise_first_error()
    if all(sample.label == "none" for sample in contents.samples):
        example = "".join(f"; {label.path} has no image" for label in contents.orphan_labels[:1])
        raise InputError(f"{path}: no image pairs with a label by name{example}")
    return contents.samples


def load_ground_truth(path: Path) -> list[Sample]:
    """Like `load_samples`, but keep labels without images: `path` may hold only masks or boxes."""
    contents = scan_dataset(path, allow_labels_only=True)
    contents.raise_first_error()
    return contents.samples + contents.orphan_labels


def load_scene_samples(path: Path) -> list[Sample]:
    """Load images that have a frame-level class, in `columns["class"]`, and no mask.

    `path` is a table of `image`, `class` and optional `split`, or a directory, whose `scenes.csv`
    takes precedence. Otherwise, a subdirectory named after a split sets the split, and the
    innermost other directory sets the class.
    """
    path = _require_existing_path(path)
    if path.is_file():
        samples = read_scene_manifest(path)
    elif tables := [p for p in list_directory(path) if p.name.lower() == _SCENE_MANIFEST_NAME]:
        samples = read_scene_manifest(tables[0])
    else:
        samples = _scan_scene_directory(path)
    if not samples:
        raise InputError(f"{path}: holds no images")
    return samples


def scan_dataset(path: Path, allow_labels_only: bool = False) -> DatasetContents:
    """Return the contents of `path`, including errors, without decoding the dataset's images."""
    path, tree = _require_existing_path(path), DirectoryTree()
    try:
        if path.is_file():
            contents = _scan_file(tree, path)
        else:
            contents = _scan_directory(tree, path, allow_labels_only)
    except OSError as error:
        raise InputError(f"{str(error.filename or path)[:300]}: {format_error(error)}") from error
    samples = complete_metadata(contents.samples + contents.orphan_labels)
    contents.samples = [sample for sample in samples if sample.image]
    contents.orphan_labels = [sample for sample in samples if not sample.image]
    contents.layouts = list(dict.fromkeys(contents.layouts))
    return contents


def _require_existing_path(path: Path) -> Path:
    if not (path := normalise_path(path)).exists():
        raise InputError(f"{path}: no such file or directory")
    return path


def _scan_file(tree: DirectoryTree, path: Path) -> DatasetContents:
    if path.suffix.lower() in (".csv", ".tsv"):
        return read_manifest(tree, path, partial(_discover_labels, tree))
    contents = DatasetContents()
    if path.suffix.lower() == ".json":
        discovery.add_json_annotations(contents, tree, path, path)
    if not (contents.samples or contents.orphan_labels or contents.errors):
        raise InputError(f"{path}: not a dataset; give a directory, a CSV manifest or a COCO file")
    return contents


def _scan_directory(tree: DirectoryTree, root: Path, allow_labels_only: bool) -> DatasetContents:
    if listed := _read_nearest_manifest(tree, root):
        return listed
    contents, directories, manifest_roots = DatasetContents(), [], set[Path]()
    for directory in tree.walk_directories(root):
        path = directory.path
        if not manifest_roots.isdisjoint(path.parents):
            continue
        if find_manifest(path) and (listed := _read_nearest_manifest(tree, path)):
            manifest_roots.add(path)
            contents.extend(listed)
        else:
            directories.append(directory)
    contents.extend(discovery.discover_samples(tree, root, directories))
    has_images = any(is_image_directory(directory.path.name) for directory in directories)
    if allow_labels_only and not _has_labels(contents) and not has_images:
        contents = discovery.discover_orphan_labels(tree, root, directories)
    if not _has_labels(contents):
        raise discovery.create_unknown_layout_error(root, directories)
    return contents


def _has_labels(contents: DatasetContents) -> bool:
    has_labelled_sample = any(sample.label != "none" for sample in contents.samples)
    return has_labelled_sample or bool(contents.orphan_labels or contents.errors)


def _discover_labels(tree: DirectoryTree, root: Path) -> list[Sample]:
    contents = discovery.discover_samples(tree, root, list(tree.walk_directories(root)))
    contents.raise_first_error()
    return contents.samples


def _read_nearest_manifest(tree: DirectoryTree, root: Path) -> DatasetContents | None:
    """Return the rows inside `root` from the nearest manifest, in or above it, that has any."""
    for directory in dict.fromkeys((root, root.resolve())):
        for manifest in filter(None, map(find_manifest, (directory, *directory.parents))):
            contents = read_manifest(tree, manifest, partial(_discover_labels, tree))
            if manifest.parent != directory:
                contents.samples = [s for s in contents.samples if _is_in_directory(s, directory)]
            if contents.samples:
                contents.manifest_roots = [directory]
                return contents
    return None


def _is_in_directory(sample: Sample, directory: Path) -> bool:
    paths = sample.image, sample.mask
    return any(isinstance(path, Path) and path.is_relative_to(directory) for path in paths)


def _scan_scene_directory(root: Path) -> list[Sample]:
    samples = []
    for directory in DirectoryTree().walk_directories(root):
        names = (root.name, *directory.path.relative_to(root).parts)
        split = next(filter(None, map(parse_split_name, names)), "")
        class_name = next((name for name in names[::-1] if not parse_split_name(name)), root.name)
        samples += [
            Sample(image, None, root.name, split, columns={"class": class_name})
            for image in list_directory(directory.path)
            if image.suffix.lower() in IMAGE_SUFFIXES
        ]
    return samples
