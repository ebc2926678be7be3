"""A pytest plugin with what the tests do differently under `make gpu-check`."""

import os
import sys

import pytest
import torch

RUNNING = "SHARDLINE_GPU_CHECK" in os.environ


def pytest_runtest_logreport(report):
    """Shows a failure at once, as a run on a borrowed GPU may not reach its summary."""
    if RUNNING and report.failed and "PYTEST_XDIST_WORKER" not in os.environ:
        crash = getattr(report.longrepr, "reprcrash", None)
        message = (crash.message if crash else report.longreprtext).partition("\n")[0]
        print(f"\nFAILED {report.nodeid}: {message[:300]}", file=sys.__stdout__, flush=True)


@pytest.fixture(autouse=True)
def no_graphs_without_the_caching_allocator(monkeypatch):
    """The memcheck step turns the allocator's cache off, and a capture may not call cudaMalloc."""
    if "PYTORCH_NO_CUDA_MEMORY_CACHING" in os.environ:

        def skip(*_, **__):
            pytest.skip("a CUDA graph needs the caching allocator")

        monkeypatch.setattr(torch.cuda.CUDAGraph, "__new__", skip)
