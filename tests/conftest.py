import os

import pytest
from hypothesis import settings

from tests.support.home import Home
from tests.support.http_server import HttpServer
from tests.support.issuer import Issuer

pytest_plugins = ["tests.support.sample"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=200)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"no test may skip in CI: {report.longrepr}"
    return report


@pytest.fixture
async def home(tmp_path):
    home = Home(tmp_path / "home")
    yield home
    await home.close()


@pytest.fixture
async def issuer():
    server = await Issuer().start()
    yield server
    await server.close()


@pytest.fixture
async def upstream():
    server = await HttpServer().start()
    yield server
    await server.close()
