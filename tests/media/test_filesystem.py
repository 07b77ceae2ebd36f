import pytest

from polypsight.media.filesystem import list_directory, write_atomically


def test_list_directory_sorts_naturally_and_omits_system_files(tmp_path):
    names = ["f_2.png", "F_9.png", "f_0010.png", "f_100.png"]
    for name in [*names, "Thumbs.db", "._f_2.png", ".DS_Store"]:
        (tmp_path / name).touch()
    assert [path.name for path in list_directory(tmp_path)] == names


def test_write_atomically_keeps_the_old_content_on_error(tmp_path):
    path = tmp_path / "a.txt"
    with write_atomically(path) as temporary_path:
        temporary_path.write_text("old")
    with pytest.raises(RuntimeError), write_atomically(path) as temporary_path:
        temporary_path.write_text("new")
        raise RuntimeError
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]
