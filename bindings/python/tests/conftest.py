import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import pytest
import torch

# The tests' ranks talk over loopback alone.
os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
# Inductor would compile probes for vector instructions, though no test has it compile a kernel for the CPU.
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "1"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request: pytest.FixtureRequest) -> str:
    return request.param


@pytest.fixture(autouse=True)
def seed() -> None:
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory: pytest.TempPathFactory) -> Callable[..., str]:
    """Runs a script of this folder in a process whose driver is the stand-in, and gives what it prints."""
    if sys.platform != "linux":
        pytest.skip("the stand-in is Linux's")
    folder, tests = tmp_path_factory.mktemp("driver"), Path(__file__).parent
    options = ["--edition=2024", "--crate-type=cdylib", "--cfg=green", "-o", folder / "libcuda.so.1"]
    subprocess.run(["rustc", *options, tests.parents[2] / "tests/tests/driver/stand_in.rs"], check=True)
    (folder / "libcuda.so").symlink_to("libcuda.so.1")
    environment = os.environ | {"LD_LIBRARY_PATH": str(folder), "STAND_IN_VERSION": "12040"}

    def run(script: str, *arguments: str) -> str:
        return subprocess.check_output([sys.executable, tests / script, *arguments], env=environment, text=True)

    return run
