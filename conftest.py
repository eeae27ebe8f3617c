"""What tests/ and ops/ share."""

from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import settings

pytest_plugins = ["pytester"]

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=150)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def outside_data():
    """Other projects' test data, which is kept beside the checkout and never in it."""
    folder = Path(__file__).parent.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the outside test data (../shared/data) is absent")
    return folder


@pytest.fixture(scope="session")
def pypto_cpu():
    if find_spec("pypto") is None:
        pytest.skip("pypto has no wheel for this platform")
    from tileproof.backends.choose import open_backend

    return open_backend("pypto-cpu")


@pytest.fixture(params=["sim", "pypto-cpu", "torch"])
def backend(request):
    """Each back end that runs without a card."""
    from tileproof.backends.choose import open_backend

    return request.getfixturevalue("pypto_cpu") if request.param == "pypto-cpu" else open_backend(request.param, "cpu")
