import contextlib
import os

import pytest
import torch
from hypothesis import settings

from support import agents, models
from support.server import Server

pytest_plugins = ["support.gpu_check", "support.race_detector"]

if "SHARDLINE_GPU_CHECK" not in os.environ:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # only `make gpu-check` uses a GPU
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
torch.set_grad_enabled(False)
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # idle threads would spin on another worker's core
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # the same for numpy, in every process started from here


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the long versions of tests")


def needs_full(item):
    quick = item.get_closest_marker("quick")
    chosen = quick.kwargs.items() if quick else ()
    left_out = any(item.callspec.params[name] not in values for name, values in chosen)
    return left_out or item.get_closest_marker("full")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        config.hook.pytest_deselected(items=list(filter(needs_full, items)))
        items[:] = [item for item in items if not needs_full(item)]


@pytest.fixture(scope="session", autouse=True)
def weight_cache_outside_the_home_folder(tmp_path_factory):
    os.environ["SHARDLINE_WEIGHT_CACHE_DIR"] = str(tmp_path_factory.mktemp("weight-cache"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A random Llama with 6 query heads, 2 KV heads and a context of 4,096."""
    return models.llama(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def server(tiny):
    """A server that tests share, so none may crash it. It has the faults of support/faults.

    It never drafts, so each of its steps gives a request one token.
    """
    with Server.serve(
        tiny, "--max-concurrent-requests=24", "--speculate=0", faults=True
    ) as running:
        yield running


@pytest.fixture(scope="session")
def agent(tmp_path_factory):
    """A shared server of the scripted model in support/agents.py."""
    folder = agents.agent_model(tmp_path_factory.mktemp("agent"))
    with Server.serve(folder, "--served-model-name=agent") as running:
        yield running


@pytest.fixture
def stack():
    """An ExitStack that closes when the test ends."""
    with contextlib.ExitStack() as exits:
        yield exits
