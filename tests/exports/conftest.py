from functools import cache

import pytest
from study_files import add_review_decisions, write_video_results

from polypsight.exports.export import export_results


@pytest.fixture(scope="session")
def reviewed_results(tmp_path_factory):
    return add_review_decisions(write_video_results(tmp_path_factory.mktemp("results")))


@pytest.fixture(scope="session")
def get_export(reviewed_results, tmp_path_factory):
    """Export `reviewed_results`, cached by format and options. Tests must not modify the files."""

    @cache
    def run_export(format_name, **options):
        output = tmp_path_factory.mktemp("export") / format_name
        assert not export_results(reviewed_results, output, format_name, **options).problems
        return output

    return run_export
