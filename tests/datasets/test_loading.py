import pytest

from polypsight.core.errors import InputError
from polypsight.datasets.loading import load_scene_samples


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def describe_samples(path):
    samples = load_scene_samples(path)
    assert {sample.label for sample in samples} == {"none"}
    return sorted((sample.path.name, sample.columns["class"], sample.split) for sample in samples)


def test_scene_directory_names_set_the_class_and_split(tmp_path):
    names = "Train/caecum/a.png", "instrument/test/b.JPG", "Validation/c.webp", "d.png", "notes.txt"
    create_files(tmp_path / "outside", *names)
    assert describe_samples(tmp_path / "outside") == [
        ("a.png", "caecum", "train"),
        ("b.JPG", "instrument", "test"),
        ("c.webp", "outside", "val"),
        ("d.png", "outside", ""),
    ]


@pytest.mark.parametrize(
    "text",
    [
        "split,class,image\ntest,caecum,x/a.png\ntrain,polyp,x/b.png\n",
        "\ufeffMy scenes;;\r\nFile;Label;Subset\r\n"
        "x\\a.png;caecum;TEST\r\n;;\r\nx\\b.png;polyp;Training\r\n",
    ],
)
def test_scene_manifest_overrides_directory_names(tmp_path, text):
    create_files(tmp_path, "x/a.png", "x/b.png", "x/unlisted.png")
    (tmp_path / "Scenes.csv").write_text(text, encoding="utf-8")
    expected = [("a.png", "caecum", "test"), ("b.png", "polyp", "train")]
    assert describe_samples(tmp_path) == describe_samples(tmp_path / "Scenes.csv") == expected


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("tset,polyp,a.png", "unknown split 'tset'"),
        ("test,polyp,b.png", "'b.png' does not exist"),
        ("test,,a.png", "class is empty"),
        ("", "holds no images"),
    ],
)
def test_invalid_scene_row_error_states_the_cause(tmp_path, row, message):
    create_files(tmp_path, "a.png")
    (tmp_path / "scenes.csv").write_text(f"split,class,image\n{row}\n")
    with pytest.raises(InputError, match=message):
        load_scene_samples(tmp_path)
