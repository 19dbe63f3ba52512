import csv
import io
import json
import signal
import subprocess
import sys
import time

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from continual_prompts import AutoContinualModel
from continual_prompts.cli import main
from continual_prompts.methods.registry import METHODS

from .. import tiny
from ..forks import Forked
from ..tiny import TASKS, files_in

COMMAND = [sys.executable, "-m", "continual_prompts"]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys, base_folders):
    """Runs a command line in a folder that holds `spring`, `autumn`, `held-out` and the bases `vit` and `clip`."""
    monkeypatch.chdir(tmp_path)
    for folder, names in {"spring": TASKS[0], "autumn": TASKS[1], "held-out": TASKS[0] + TASKS[1]}.items():
        tiny.write_folder(tmp_path / folder, names, seed=int(folder == "held-out"))
    for kind, folder in base_folders.items():
        (tmp_path / kind).symlink_to(folder)

    def run(line, status=0):
        assert main(line.split()) == status
        return capsys.readouterr()

    return run


@pytest.fixture
def learned(run):
    run("learn model spring --base vit --epochs 1")


@pytest.mark.parametrize("method", METHODS)
def test_learn_more_then_predict_evaluate_and_describe(method, run, tmp_path):
    run(f"learn model spring --base {tiny.kind_for(method)} --method {method} --epochs 1")
    report = json.loads(run("learn model autumn --name autumn --epochs 1 --validation held-out --format json").out)
    assert [list(report["validation"][when]) for when in ("before", "after")] == [TASKS[0], TASKS[0] + TASKS[1]]
    results = json.loads(run("predict model held-out --top-k 2 --batch-size 7 --format json").out)
    right = [result["predictions"][0]["label"] == result["file"].split("/")[1] for result in results]
    evaluation = json.loads(run("evaluate model held-out --format json").out)
    assert (evaluation["accuracy"], evaluation["per_class"]) == (sum(right) / 30, report["validation"]["after"])
    expected = AutoContinualModel.from_pretrained("model").predict([results[0]["file"]])[0][0]
    assert results[0]["predictions"][0] == pytest.approx(expected, abs=1e-4)
    size = next(tmp_path.glob("model/tasks/001-*")).stat().st_size
    assert run("info model").out.splitlines()[-1].split()[::6] == ["autumn", "eel"]
    assert run("info model --format csv").out.splitlines()[-1].startswith(f'autumn,12,{size},"dog, eel",20')


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("learn new nowhere --base vit", "no file or folder nowhere"),
        ("learn new spring --base vit --method rainbwo", "Did you mean 'rainbow'"),
        ("learn new spring --base spring", "Cannot load the base model spring"),
        ("learn new spring --base vit --method protps", "needs a CLIPModel"),
        ("learn new spring --base vit --epochs 0", "epochs must be"),
        ("learn new spring --base vit --image-size 2", "image_size must be"),
        ("learn new spring --config nothing.toml", "nothing.toml"),
        ("learn autumn spring --base vit", "holds something else"),
        ("learn model autumn --name task-1", "called 'task-1' already"),
        ("learn model autumn --image-size 24", "image_size is 16 in this model, and cannot change"),
        ("learn model autumn --method simplecil", "method rainbow, which cannot change"),
        ("learn model autumn --base clip", "other weights"),
        ("learn model spring --validation autumn", "none of the model's classes"),
        ("predict model nothing.jpg", "no file or folder nothing.jpg"),
        ("predict model spring --top-k 0", "top_k must be"),
        ("predict model spring --threshold 50", "from 0 to 1"),
        ("evaluate model autumn", "None of the data's classes"),
        ("info spring", "holds no saved model"),
    ],
)
def test_a_mistake_gets_one_line_and_changes_nothing(line, message, run, learned, tmp_path):
    before = files_in(tmp_path)
    output = run(line, status=1)
    assert not output.out and output.err.count("\n") == 1 and message in output.err
    assert files_in(tmp_path) == before and not (tmp_path / "new").exists()


def test_a_settings_file(run, tmp_path):
    settings = tmp_path / "a.toml"
    settings.write_bytes("\ufeffbase = 'vit'\r\n\r\nlayers = [0, 1]\r\nepochs = 9\r\nbatch_size = 9\r\n".encode())
    tiny.write_folder(tmp_path / "large", TASKS[0], 12)
    assert json.loads(run("learn model large --config a.toml --epochs 2 --format json").out)["steps"] == 8  # 28 train
    run("learn model autumn --config a.toml --epochs 1")
    assert AutoContinualModel.from_pretrained("model").config.layers == (0, 1)
    for text, message in [("epocs = 2", "Did you mean 'epochs'"), ("learning_rate = 0,1", "not TOML")]:
        settings.write_text(text)
        assert message in run("learn model autumn --config a.toml", status=1).err


def test_a_later_command_may_repeat_fixed_settings_and_add_to_adjustable_ones(run, tmp_path):
    for name in ("ant", "bee"):
        (tmp_path / "a.toml").write_text(f"templates = 'a {{}}.'\nclass_texts = {{ {name} = 'wood {name}' }}")
        run(f"add-classes model {name} --base clip --method zero-shot --config a.toml")
    assert AutoContinualModel.from_pretrained("model").config.class_texts == {"ant": "wood ant", "bee": "wood bee"}


def test_unreadable_images(run, learned, tmp_path):
    (tmp_path / "autumn" / "dog" / "3-bad.jpg").write_text("oops")
    output = run("predict model autumn --format json --threshold 1", status=1)
    assert [result["predictions"][0]["label"] for result in json.loads(output.out)] == [None] * 12
    assert "3-bad.jpg" in output.err and "3-bad.jpg" in run("learn model autumn", status=1).err
    assert json.loads(run("learn model autumn --skip-unreadable --epochs 1 --format json").out)["images"] == 12


def test_csv_holds_no_formula(run, tmp_path):
    tiny.write_folder(tmp_path / "odd", ["=1+1", "@a", "b;-2", 'c,"d"'], 1)
    run("learn model odd --base vit --method simplecil")
    (tmp_path / "+in").symlink_to("odd")
    (tmp_path / "odd/=1+1/0.png").rename(tmp_path / "odd/=1+1/9\u202fAM.png")
    rows = list(csv.reader(io.StringIO(run("predict model +in --format csv").out)))
    assert [row[1] for row in rows] == ["label", "'=1+1", "'@a", "b;'-2", 'c,"d"']
    assert rows[1][0] == "'+in/=1+1/9\u202fAM.png"


def test_trackers_receive_the_losses(run, tmp_path):
    (tmp_path / "a.toml").write_text("base = 'vit'\nadapt_every_task = false")  # so that small tasks train
    run("learn model autumn --config a.toml --epochs 1")
    report = json.loads(run("learn model spring --epochs 10 --tracker tensorboard --format json").out)
    events = EventAccumulator("runs/model").Reload()
    assert {"loss/classification", "loss/sparsity", "loss/matching"} <= set(events.Tags()["scalars"])
    assert [event.step for event in events.Scalars("loss/total")] == [1 + 10, 1 + 20]
    assert events.Scalars("loss/total")[-1].value == pytest.approx(report["losses"]["total"])


def test_help_imports_nothing_slow():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], "--help"], capture_output=True, text=True
    )
    assert "predict" in result.stdout and "argparse" in result.stderr and "torch" not in result.stderr


def test_a_killed_command_resumes_to_the_same_model(run, tmp_path):
    (tmp_path / "a.toml").write_text("base = 'vit'\nsteps = 150\ncheckpoint_steps = 10")
    tiny.write_folder(tmp_path / "large", TASKS[0], 12)
    arguments = ["learn", "killed/model", "large", "--config", "a.toml"]
    killed = Forked("continual_prompts", *arguments)
    while killed.process.is_alive() and not list(tmp_path.glob("killed/model/.checkpoints/checkpoint-*")):
        time.sleep(0.01)
    killed.process.kill()
    assert killed.wait() == -signal.SIGKILL
    resumed = Forked("continual_prompts", *arguments)
    assert resumed.wait() == 0
    assert "Resuming task-1 after step" in resumed.stderr
    run("learn whole/model large --config a.toml")
    assert files_in(tmp_path / "killed") == files_in(tmp_path / "whole")


def test_two_commands_at_once_keep_both_tasks(run):
    lines = [f"learn model {data} --base vit --name {data} --epochs 30".split() for data in ("spring", "autumn")]
    assert [process.wait() for process in [Forked("continual_prompts", *line) for line in lines]] == [0, 0]
    assert sorted(AutoContinualModel.from_pretrained("model").task_names) == ["autumn", "spring"]


def test_only_our_own_checkpoints_are_removed(run, tmp_path):
    (checkpoints := tmp_path / "model" / ".checkpoints").mkdir(parents=True)
    (checkpoints / "mine.pt").touch()
    run("learn model spring --base vit --epochs 1")
    assert [path.name for path in checkpoints.iterdir()] == ["mine.pt"]
