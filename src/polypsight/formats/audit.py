"""The schema of the `data check` report. Paths are relative to the dataset."""

from pydantic import BaseModel

# EndoCV's size classes: exclusive upper bounds on the box area, in pixels.
AREA_LIMITS = {"small": 100**2, "medium": 200**2, "large": float("inf")}


class FileIssue(BaseModel):
    file: str
    cause: str


class Leak(BaseModel):
    """A frame with a duplicate, or a frame of its sequence or patient, in an earlier split."""

    kind: str  # duplicate, near-duplicate, sequence, or a column such as patient
    dataset: str
    file: str
    split: str
    other_file: str
    other_split: str
    gap: int | None = None  # distance in frames, for the kind "sequence"


class SubsetCounts(BaseModel):
    """Frame and polyp counts of one subset of a dataset."""

    dataset: str = ""
    part: str = ""  # a centre or a split
    frames: int
    sequences: int
    positive: int
    negative: int
    unlabelled: int  # includes frames with an unreadable label
    polyps: int
    polyps_per_frame: dict[int, int]
    sizes: dict[str, int]


class MapPoint(BaseModel):
    file: str
    centre: str  # the dataset name, followed by the centre if known
    split: str
    x: float
    y: float


class Audit(BaseModel):
    format_version: int = 1
    name: str
    frames: int
    layouts: list[str]
    mask_encodings: dict[str, str]
    unreadable: list[FileIssue]
    unpaired: list[FileIssue]
    mis_sized: list[FileIssue]
    doubtful: list[FileIssue]
    unused: list[FileIssue]  # one per directory
    duplicates: list[list[str]]
    near_duplicates: list[list[str]]
    leaks: list[Leak]
    notes: list[str]
    total: SubsetCounts
    by_centre: list[SubsetCounts]
    by_split: list[SubsetCounts]
    map: list[MapPoint]  # t-SNE points; empty unless requested

    @property
    def errors(self) -> list[FileIssue]:
        """The issues that make a file unusable."""
        return self.unreadable + self.unpaired + self.mis_sized

    @property
    def is_clean(self) -> bool:
        warnings = self.doubtful, self.duplicates, self.near_duplicates, self.leaks
        return not self.errors and not any(warnings)
