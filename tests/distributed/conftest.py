import pytest

from tests.distributed.ranks import Ranks


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    shared = Ranks(tmp_path_factory.mktemp("ranks"))
    yield shared
    shared.stop()
