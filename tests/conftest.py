import gc
import os
import shutil
import tempfile
from pathlib import Path

import certifi
import pytest

# Before Prefect is imported: it reads its settings once.
HOME = Path(tempfile.mkdtemp(prefix="tensorprep-tests-"))
for name in [name for name in os.environ if name.startswith("PREFECT_")]:
    del os.environ[name]
os.environ.pop("TENSORPREP_STORE", None)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each command would compile tensorprep again
# Each of Prefect's clients loads all certificates, for 50 ms, even to speak plain HTTP.
(HOME / "one.pem").write_text("".join(certifi.contents().partition("END CERTIFICATE-----")[:2]))
os.environ.update(
    PREFECT_HOME=str(HOME / "prefect"),
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
    PREFECT_API_SSL_CERT_FILE=str(HOME / "one.pem"),
    TENSORPREP_TEST_IN_PROCESS="1",
    TENSORPREP_CACHE=str(HOME / "cache"),
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    # Idle threads would spin on the cores that the tests beside this one need.
    OMP_WAIT_POLICY="PASSIVE",
    OPENBLAS_NUM_THREADS="1",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A server takes long to start, so of the tests that need one only the flow's are quick."""
    for item in items:
        is_kept = item.path.name == "test_flow.py" or item.get_closest_marker("cluster")
        if "server" in item.fixturenames and not is_kept:
            item.add_marker("slow")


def pytest_collection_finish():
    gc.freeze()  # the imports' objects, which each collection would go through


def pytest_unconfigure():
    shutil.rmtree(HOME, ignore_errors=True)


@pytest.fixture(scope="session")
def server():
    """A real Prefect server. The runs of a test that asks for it are flows on that server."""
    from tests.helpers import ui_process

    with ui_process() as api:
        yield api
        from prefect.logging.handlers import APILogWorker

        APILogWorker.drain_all()


@pytest.fixture
def flows(monkeypatch):
    """Runs choose their way as a user's do. Without this or `server`, none uses Prefect."""
    monkeypatch.delenv("TENSORPREP_TEST_IN_PROCESS")


@pytest.fixture(autouse=True)
def _flows_on_the_server(request):
    if "server" in request.fixturenames:
        request.getfixturevalue("flows")


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    """So that each test has the default store to itself."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run():
    """`tp.run`, checking on the way that `tp.plan` foresaw each count and cause."""
    import tensorprep as tp

    def checked_run(target, *, foreseen=True, **options):
        plan = tp.plan(target, **options) if foreseen else None
        result = tp.run(target, quiet=True, **options)
        if plan:
            for name, step in result.summary["steps"].items():
                if (planned := plan["steps"][name])["computed"] is not None:  # else it is hidden
                    assert planned == {key: step[key] for key in planned}, name
            assert plan["version"] in (None, result.version)
        return result

    return checked_run


@pytest.fixture
def service(monkeypatch):
    """A paid service, whose address is in SERVICE_URL. Retries wait only a moment."""
    from tests.service import running

    monkeypatch.setattr("tensorprep.tasks.steps.custom.external.service.FIRST_WAIT", 0.005)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with running() as started:
        monkeypatch.setenv("SERVICE_URL", started.url)
        yield started


@pytest.fixture
def photos(tmp_path):
    from tests.helpers import write_photos

    return write_photos(tmp_path / "photos", 24)


@pytest.fixture(scope="session")
def real_data():
    if not (folder := os.environ.get("TENSORPREP_TEST_DATA")):
        pytest.skip("TENSORPREP_TEST_DATA does not name the folder of public test data")
    return Path(folder)
