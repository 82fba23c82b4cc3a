import os

import pytest

import rollstore as rs
from tests.support import rewrite

os.environ.update(SDL_VIDEODRIVER="dummy", SDL_AUDIODRIVER="dummy", PYGAME_HIDE_SUPPORT_PROMPT="1")
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", WANDB_MODE="disabled")


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """Every test has a cache folder of its own."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("ROLLSTORE_CACHE", str(folder))
    return folder


@pytest.fixture
def store(tmp_path):
    return rs.open(tmp_path / "store", create=True)


@pytest.fixture(params=["mapped", "straddling", "cached"])
def read_path(request):
    """A function that rewrites a store so that it is read in one of the three ways."""

    def convert(store):
        if request.param != "mapped":
            rewrite(store, "2.1" if request.param == "cached" else "2.0")
        return rs.open(store.path)

    convert.name = request.param
    return convert
