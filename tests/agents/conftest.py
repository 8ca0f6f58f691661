import functools
import inspect

import pytest

from rlfuse.agents import Store
from rlfuse.agents._algorithms._base import block_on
from support.agents import without_ray
from support.tiny_models import save_checkpoint


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Run `async def` tests."""
    if inspect.iscoroutinefunction(test := pyfuncitem.obj):
        pyfuncitem.obj = functools.wraps(test)(lambda **fixtures: block_on(test(**fixtures)))


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path / "store.db") as opened:
        yield opened


@pytest.fixture
def local_workers():
    with without_ray():
        yield


@pytest.fixture(scope="session")
def tiny_path(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("tiny"))
