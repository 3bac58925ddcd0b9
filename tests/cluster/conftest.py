import os
import secrets

import fsspec
import pytest

from tests.cluster.services import CREDENTIALS, HOST, Proxy, s3_server


@pytest.fixture(scope="package")
def s3(tmp_path_factory):
    folder = tmp_path_factory.mktemp("s3")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in CREDENTIALS.items():
            patch.setenv(name, value)
        with s3_server(folder) as port, Proxy(port) as proxy:
            patch.setenv("AWS_ENDPOINT_URL", f"http://{HOST}:{proxy.server_port}")
            proxy.files = fsspec.filesystem("s3", use_listings_cache=False)
            yield proxy
            proxy.shutdown()


@pytest.fixture
def bucket(s3, tmp_path, monkeypatch):
    """A new folder's URL, seen from a machine that knows nothing of it yet."""
    monkeypatch.setenv("TENSORPREP_CACHE", str(tmp_path / "cache"))
    return f"s3://data/{secrets.token_hex(4)}"
