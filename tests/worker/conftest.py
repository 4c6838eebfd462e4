import pytest

from tests.worker.site import Site


@pytest.fixture
def site(url, tmp_path):
    with Site(url, tmp_path) as site:
        yield site
