import logging
import os
import shutil
from contextlib import ExitStack
from functools import cache

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["HEADWAY_SKIP_CHECK"] = "1"

import pytest
import torch

# Triton reads this once, when it is first imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from hypothesis import settings

from headway.planner import plan
from tests.support.checkpoints import SMOL, write_checkpoint
from tests.support.encoders import write_encoder
from tests.support.servers import shared_server, thread_server
from tests.support.tools import write_marked_checkpoint
from tests.support.vision import write_seeing

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    text = "follow the guides with the models that they name, and not with smaller ones"
    parser.addoption("--real-models", action="store_true", help=text)


@pytest.fixture(scope="session", autouse=True)
def own_weight_cache(tmp_path_factory):
    os.environ["HEADWAY_CACHE_DIR"] = str(tmp_path_factory.mktemp("weight-cache"))


@pytest.fixture(autouse=True)
def own_log_level():
    """`serve` sets it for the whole process, and some tests run that command in this one."""
    yield
    logging.getLogger("headway").setLevel(logging.NOTSET)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def embedder(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="session")
def reranker(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("reranker"), scores=True)


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """Gives the folder of a family's model with a vision tower."""
    return cache(lambda name: write_seeing(tmp_path_factory.mktemp("seeing"), name))


@pytest.fixture
def tiny_copy(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.fixture(scope="session")
def server(tiny):
    """For tests that leave the engine as they found it."""
    with thread_server(tiny) as running:
        yield running


@pytest.fixture(scope="session")
def application(tiny, embedder, reranker):
    """A chat model, an embedder and a reranker in one process."""
    with shared_server({"chat": tiny, "embedder": embedder, "reranker": reranker}) as running:
        yield running


@pytest.fixture(scope="session")
def smol_server():
    with thread_server(SMOL, kv_cache_size="256MiB") as running:
        yield running


@pytest.fixture
def serve(tiny):
    """Guesses are off unless asked for, since timing decides which steps and rows they add."""
    with ExitStack() as stack:

        def start(model=tiny, speculation=False, **options):
            return stack.enter_context(thread_server(model, speculation=speculation, **options))

        yield start


@pytest.fixture(scope="session")
def marked(tmp_path_factory):
    return write_marked_checkpoint(tmp_path_factory.mktemp("marked"))


@pytest.fixture
def short_trials(monkeypatch):
    """For tests that need a plan, and not a precise one."""
    monkeypatch.setattr(plan, "_EFFORT", 0.03)
