import itertools
import os
import socket
import sys

import pytest
import torch

import modspec
from support import MIXED

# The tensors are small, and threads that wait for a busy core slow everything down.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def spec_file(tmp_path):
    """Write a spec, and return its path."""
    numbers = itertools.count()

    def write(source, name=None):
        path = tmp_path / (name or f"net{next(numbers)}.mod")
        path.write_text(source, encoding="utf-8")
        return path

    return write


@pytest.fixture
def load(spec_file):
    """Compile and import a spec's text."""
    return lambda source, **params: modspec.load(spec_file(source), **params)


@pytest.fixture
def gpu_tuning(monkeypatch):
    """Run on the CPU the very algorithm that CUDA gets, in the packages loaded so far too."""
    for name, module in list(sys.modules.items()):
        if name.endswith("runtime.devices") and name.startswith("modspec"):
            monkeypatch.setitem(module.TUNINGS, "cpu", module.TUNINGS["cuda"])


@pytest.fixture
def mixed(load):
    """A package with every kind of weight."""
    return load(MIXED)


@pytest.fixture(params=["cpu", "gpu"])
def either_tuning(request, mixed):
    """Run a test of `mixed` with the CPU's algorithm and with CUDA's."""
    if request.param == "gpu":
        request.getfixturevalue("gpu_tuning")
    return mixed


@pytest.fixture
def free_port():
    def find():
        with socket.create_server(("127.0.0.1", 0)) as server:
            return server.getsockname()[1]

    return find
