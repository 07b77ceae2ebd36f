import pytest
from dataset_files import POLYPGEN_LINE, write_file, write_pairs

from polypsight.core.errors import InputError
from polypsight.datasets.loading import load_ground_truth, load_samples

VALID_MANIFEST = (
    "split,image,mask\ntrain,A/images/1.png,A/masks/1.png\nval,A/images/2.png,A/masks/2.png\n"
)


@pytest.fixture
def dataset_root(tmp_path):
    write_pairs(tmp_path / "A", "123")
    write_pairs(tmp_path / "B", "4")
    return tmp_path


@pytest.mark.parametrize("target", ["", "splits.csv", "A", "A/images", "A/masks", "B/../A"])
@pytest.mark.parametrize(
    "text",
    [
        VALID_MANIFEST,
        VALID_MANIFEST.replace("/", "\\").replace(",", ";").replace("val", " Validation"),
        "Our splits\n\n" + VALID_MANIFEST.upper(),
        VALID_MANIFEST + VALID_MANIFEST,
        "subset,file name\nTraining,A/images/1.png\nvalid,A/images/2.png\n",
        "split,image\ntrain,1\nval,2.jpg\n",
    ],
)
def test_only_listed_frames_load_with_their_splits(dataset_root, text, target):
    write_file(dataset_root / "splits.csv", text)
    assert [(s.split, s.image, s.mask) for s in load_samples(dataset_root / target)] == [
        (split, dataset_root / f"A/images/{name}.png", dataset_root / f"A/masks/{name}.png")
        for split, name in (("train", 1), ("val", 2))
    ]


def test_metadata_columns_and_labels_are_read(dataset_root):
    write_file(dataset_root / "box.txt", POLYPGEN_LINE)
    write_file(
        dataset_root / "splits.csv",
        "dataset,Center,video,order,Scope make,image,mask,boxes\n"
        "d,Oslo,v,7.0,Pentax,A/images/1.png,,\n,,,,,A/images/2.png,,box.txt\n"
        ",,,,,A/images/3.png,A/masks/missing.png,\n",
    )
    first, second, third = load_samples(dataset_root)
    assert (first.dataset, first.centre, first.sequence, first.order) == ("d", "Oslo", "v", 7)
    assert first.columns == {"scope_make": "Pentax"}
    assert [first.label, second.label, third.label] == ["empty", "boxes", "mask"]


def test_blank_split_inherits_the_test_split_of_its_sequence(dataset_root):
    write_file(dataset_root / "splits.csv", "image,split,sequence\n1,test,v\n2,,v\n3,,w\n")
    assert [sample.split for sample in load_samples(dataset_root)] == ["test", "test", ""]


def test_manifest_in_a_subdirectory_is_applied(dataset_root):
    write_file(dataset_root / "A/splits.csv", "split,image,mask\ntest,images/1.png,masks/1.png\n")
    assert [(s.dataset, s.split) for s in load_samples(dataset_root)] == [("A", "test"), ("B", "")]


def test_directory_absent_from_the_manifest_loads_by_layout(dataset_root):
    write_file(dataset_root / "splits.csv", VALID_MANIFEST)
    assert [sample.image.name for sample in load_samples(dataset_root / "B")] == ["4.png"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (VALID_MANIFEST.replace("val", "holdout"), "line 3: unknown split 'holdout'"),
        (VALID_MANIFEST + "test,A/images/1.png,A/masks/1.png", "line 4: 1.png is also on line 2"),
        (VALID_MANIFEST + "test,,A/masks/3.png", "line 4: names no image"),
        ("image,split\nmissing.png,train", "not among the labelled images"),
        ("image,mask,order\na,b,1.5", "non-negative integer"),
        ("image,mask,sequence,order\na,b,v,1\nc,d,v,", "line 3: only some frames"),
        ("image,mask,format_version\na,b,2", "newer"),
        ("picture,mask\na,b", "no column named image"),
        ("image,split\nA/images/5.png,train", "no image pairs with a label"),
        ("image,mask\n", "lists no images"),
    ],
)
def test_invalid_manifest_error_states_the_cause(dataset_root, text, message):
    write_file(dataset_root / "A/images/5.png", "no mask has this name")
    write_file(dataset_root / "splits.csv", text)
    with pytest.raises(InputError, match=message):
        load_samples(dataset_root / "A")


def test_real_directories_keep_their_splits_and_centres(real_data):
    splits = [sample.split for sample in load_ground_truth(real_data / "Kvasir-SEG")]
    assert [splits.count(name) for name in ("train", "val", "test")] == [840, 60, 100]
    centres = {s.sequence: s.centre for s in load_samples(real_data / "PolypGen")}
    assert [centres[f"seq{number}"] for number in (1, 5, 11, 19)] == ["C4", "C2", "C1", "C6"]
