import pytest

from tests.support.proxy import COMMAND
from tests.support.walk import walk


@pytest.mark.slow
def test_the_walk_frees_the_disk_and_prints_what_the_page_shows(tmp_path):
    walk(COMMAND, tmp_path)
