import gc
import logging
import os
import tempfile
import threading

import pytest

from .loopback_hub import LoopbackHub

# The client reads these once, so they are set before any Hugging Face import. No test can reach another host.
HUB, HOME = LoopbackHub(), tempfile.TemporaryDirectory()
os.environ |= {
    "HF_ENDPOINT": HUB.url,
    "HF_HOME": HOME.name,
    "HF_HUB_CACHE": f"{HOME.name}/hub",
    "HF_TOKEN": "a-strangers-token",
    "HF_HUB_OFFLINE": "0",
    "HF_HUB_DISABLE_XET": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "NO_PROXY": "127.0.0.1",
    "OMP_NUM_THREADS": "1",
}


def pytest_configure(config):
    """`pytest -m gpu` needs a GPU. Any other run stays on the CPU, and so do the processes that it starts."""
    if config.option.markexpr.split()[:1] != ["gpu"]:
        os.environ |= {"CUDA_VISIBLE_DEVICES": "", "ACCELERATE_TORCH_DEVICE": "cpu"}
        return
    import torch

    if not torch.cuda.is_available():
        raise pytest.UsageError(f"The GPU tests need a CUDA device, and torch {torch.__version__} finds none.")


def pytest_sessionstart():
    gc.set_threshold(50_000)  # by default the collector walks the imported libraries' objects again and again


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def hub():
    threading.Thread(target=HUB.serve_forever, daemon=True).start()
    yield HUB
    HUB.shutdown()


@pytest.fixture(scope="session", autouse=True)
def no_structured_traces():
    """pytest would listen to this logger since it does not propagate, and torch would then trace every export."""
    logging.getLogger("torch.__trace").propagate = True


@pytest.fixture(scope="session")
def base_folders(tmp_path_factory):
    from . import tiny

    return {kind: tiny.save_base(kind, tmp_path_factory.mktemp(kind)) for kind in ("vit", "clip", "siglip")}
