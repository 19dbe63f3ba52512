import os

# Before any Hugging Face import. The tests reach no network: those of the Hub start a server of their own.
os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "OMP_NUM_THREADS": "1"}

import pytest

from . import tiny


@pytest.fixture(scope="session")
def base_folders(tmp_path_factory):
    return {kind: tiny.save_base(kind, tmp_path_factory.mktemp(kind)) for kind in ("vit", "clip")}
