import os
from pathlib import Path

import pytest

REAL_DATA = Path(os.environ.get("POLYPSIGHT_DATA", Path(__file__).parents[2] / "shared" / "data"))


@pytest.fixture(scope="session")
def real_data():
    """The directory of public colonoscopy data, which cannot be part of the repository."""
    if not (REAL_DATA / "splits.csv").is_file():
        pytest.skip("needs colonoscopy data: set POLYPSIGHT_DATA to a directory with splits.csv")
    return REAL_DATA


@pytest.fixture(scope="session")
def detector():
    """The shipped `fast` model."""
    import polypsight

    return polypsight.load("fast", threads=2)
