import os

import pytest

import rollstore as rs
from rollstore.cluster.connection import LOCAL_VARIABLES
from tests import services
from tests.support import rewrite

os.environ.update(SDL_VIDEODRIVER="dummy", SDL_AUDIODRIVER="dummy", PYGAME_HIDE_SUPPORT_PROMPT="1")
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", WANDB_MODE="disabled")
for name in [name for name in os.environ if name.startswith(("AWS_", "RAY_"))]:
    del os.environ[name]
os.environ.update(LOCAL_VARIABLES, AWS_EC2_METADATA_DISABLED="true", NO_PROXY="127.0.0.1", no_proxy="127.0.0.1")
os.environ.update(AWS_CONFIG_FILE=os.devnull, AWS_SHARED_CREDENTIALS_FILE=os.devnull)


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """Every test has a cache folder of its own."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("ROLLSTORE_CACHE", str(folder))
    return folder


@pytest.fixture
def store(tmp_path):
    return rs.open(tmp_path / "store", create=True)


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    if not services.find_weed():
        assert not os.environ.get("CI"), "CI must install SeaweedFS"
        pytest.skip("SeaweedFS is not installed; `make tools` installs it")
    server = services.S3(tmp_path_factory.mktemp("s3"))
    yield server
    server.kill()


@pytest.fixture
def s3(s3_server, monkeypatch):
    """The server, with the AWS variables pointing at it."""
    for name, value in s3_server.variables.items():
        monkeypatch.setenv(name, value)
    return s3_server


@pytest.fixture
def bucket(s3):
    """A store in a bucket."""
    return rs.open(s3.new_uri(), create=True)


@pytest.fixture(params=["mapped", "straddling", "cached"])
def read_path(request):
    """A function that rewrites a store so that it is read in one of the three ways."""

    def convert(store):
        if request.param != "mapped":
            rewrite(store, "2.1" if request.param == "cached" else "2.0")
        return rs.open(store.path)

    convert.name = request.param
    return convert
