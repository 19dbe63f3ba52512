"""Two real CPU processes, on one machine and as two machines on loopback."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from torch.testing import assert_close

from continual_prompts import AutoContinualModel, ContinualTrainer

from . import tiny
from .distributed_script import VARIANTS, learn_and_measure


def launch(machines, *arguments):
    """Run two processes under `accelerate launch`, and return their standard output."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2", "--same_network"]
    command += [f"--num_machines={machines}", "--main_process_ip=127.0.0.1", f"--main_process_port={port}"]
    variables = os.environ | {"ACCELERATE_USE_CPU": "true", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    options = {"env": variables, "cwd": Path(__file__).parents[1], "stdout": subprocess.PIPE, "text": True}
    launchers = [
        subprocess.Popen([*command, f"--machine_rank={rank}", "-m", *arguments], **options) for rank in range(machines)
    ]
    try:
        output = "".join(launcher.communicate(timeout=300)[0] for launcher in launchers)
    finally:
        for launcher in launchers:
            launcher.terminate()
    assert [launcher.returncode for launcher in launchers] == [0] * machines
    return output


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two-machines")
    launch(2, "tests.distributed_script", str(folder))
    return folder


@pytest.fixture(scope="module")
def ranks(folder):
    return [json.loads((folder / f"rank-{rank}" / "results.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("variant", VARIANTS)
def test_two_processes_agree_with_each_other_and_with_one(variant, ranks):
    shared, (_, alone) = ranks[0][variant], learn_and_measure(variant, Accelerator())
    assert shared == ranks[1][variant]
    assert (shared["counts"], shared["reports"]) == (alone["counts"], alone["reports"])
    assert [report["images"] for report in shared["reports"]] == [1, 33]
    assert shared["losses"] == pytest.approx(alone["losses"], abs=1e-3)
    assert_close(torch.tensor(shared["logits"]), torch.tensor(alone["logits"]), atol=2e-2, rtol=0)


def test_two_processes_adapt_to_each_large_task(ranks):
    assert ranks[0]["rainbow-adapting"]["adaptation"] == ["adapted", "adapted", "too small"]


def test_one_process_writes_and_all_resume(folder, ranks):
    assert [path.name for path in (folder / "rank-1").iterdir()] == ["results.json"]
    assert (folder / "rank-0" / "rainbow" / "continual_config.json").exists()
    assert ranks[0]["resumed"] == ranks[1]["resumed"]
    assert ranks[0]["resumed"]["files"] == ranks[0]["rainbow"]["files"]  # which are named by their content


def test_the_learn_command_on_one_machine_then_on_two(tmp_path, base_folders):
    for machines, names in enumerate(tiny.TASKS[:2], start=1):
        data = tiny.write_folder(tmp_path / str(machines), names, 21)
        options = ["--base", base_folders["vit"], "--epochs", "2", "--format", "json"]
        report = json.loads(
            launch(machines, "continual_prompts", "learn", str(tmp_path / "model"), str(data), *options)
        )
        assert report["steps"] == 4  # 55 and 34 images train, in steps of 2 × 16
    model = AutoContinualModel.from_pretrained(tmp_path / "model")
    assert model.state.classifier.first.counts().tolist() == [21] * 5


def test_processes_that_do_not_know_of_each_other_are_refused(monkeypatch):
    accelerator = Accelerator()
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match=r"Accelerator\(cpu=True\)"):
        ContinualTrainer(tiny.make_model(), accelerator=accelerator)
