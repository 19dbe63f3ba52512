"""Two real CPU processes, on one machine and as two machines on loopback."""

import contextlib
import json
import re
import socket
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from torch.testing import assert_close

from continual_prompts import AutoContinualModel, ContinualTrainer

from .. import tiny
from ..distributed_script import VARIANTS, learn_and_measure
from ..forks import Forked

ON_CPU = {"ACCELERATE_USE_CPU": "true", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}


def launch(machines, module, *arguments):
    """Run two new interpreters under `accelerate launch`, and return their standard output."""
    flags = ["--multi_gpu", "--num_processes=2", "--same_network", f"--num_machines={machines}"]
    flags += ["--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}"]
    with contextlib.chdir(Path(__file__).parents[2]):
        launchers = [
            Forked(
                "accelerate.commands.launch",
                *flags,
                f"--machine_rank={rank}",
                "-m",
                module,
                *arguments,
                variables=ON_CPU,
            )
            for rank in range(machines)
        ]
    return output_of(launchers)


def fork_ranks(machines, module, *arguments):
    """Like `launch`, and much quicker: the two processes are forked, with the variables that a launcher gives them."""
    per_machine = 2 // machines
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    ranks = []
    for rank in range(2):
        place = {"RANK": str(rank), "LOCAL_RANK": str(rank % per_machine), "LOCAL_WORLD_SIZE": str(per_machine)}
        ranks.append(Forked(module, *arguments, variables=ON_CPU | group | place))
    return output_of(ranks)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def output_of(processes):
    assert [process.wait() for process in processes] == [0] * len(processes)
    return re.sub(r"\[Gloo\].*\n", "", "".join(process.stdout for process in processes))  # torch 2.10 prints these


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two-machines")
    launch(2, "tests.distributed_script", str(folder))
    return folder


@pytest.fixture(scope="module")
def ranks(folder):
    return [json.loads((folder / f"rank-{rank}" / "results.json").read_text()) for rank in range(2)]


def without_scores(report):
    """A report's counts and answers. Its scores are only close, as the logits are, and so is the order by them."""
    errors = sorted((error["row"], error["label"], error["answer"]) for error in report["errors"])
    return report | {"errors": errors, "interval": list(report["interval"]), "coverage_curve": None}


@pytest.mark.parametrize("variant", VARIANTS)
def test_two_processes_agree_with_each_other_and_with_one(variant, ranks):
    shared, (_, alone) = ranks[0][variant], learn_and_measure(variant, Accelerator())
    assert shared == ranks[1][variant]
    assert shared["counts"] == alone["counts"]
    assert list(map(without_scores, shared["reports"])) == list(map(without_scores, alone["reports"]))
    assert [report["images"] for report in shared["reports"]] == [1, 33]
    assert shared["losses"] == pytest.approx(alone["losses"], abs=1e-3)
    assert_close(torch.tensor(shared["logits"]), torch.tensor(alone["logits"]), atol=2e-2, rtol=0)


def test_two_processes_adapt_to_each_large_task(ranks):
    assert ranks[0]["rainbow"]["adaptation"] == ["adapted", "adapted", "too small"]


def test_one_process_writes_and_all_resume(folder, ranks):
    assert [path.name for path in (folder / "rank-1").iterdir()] == ["results.json"]
    assert (folder / "rank-0" / "rainbow" / "continual_config.json").exists()
    assert ranks[0]["resumed"] == ranks[1]["resumed"]
    assert ranks[0]["resumed"]["files"] == ranks[0]["rainbow"]["files"]  # which are named by their content


def test_the_learn_command_on_one_machine_then_on_two(tmp_path, base_folders):
    for start, machines, names in [(launch, 1, tiny.TASKS[0]), (fork_ranks, 2, tiny.TASKS[1])]:
        data = tiny.write_folder(tmp_path / str(machines), names, 21)
        options = ["--base", base_folders["vit"], "--epochs", "2", "--format", "json"]
        report = json.loads(start(machines, "continual_prompts", "learn", str(tmp_path / "model"), str(data), *options))
        assert report["steps"] == 4  # 55 and 34 images train, in steps of 2 × 16
    model = AutoContinualModel.from_pretrained(tmp_path / "model")
    assert model.state.classifier.main.counts().tolist() == [21] * 5


def test_processes_that_do_not_know_of_each_other_are_refused(monkeypatch):
    accelerator = Accelerator()
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match=r"Accelerator\(cpu=True\)"):
        ContinualTrainer(tiny.first_task_model(), accelerator=accelerator)
