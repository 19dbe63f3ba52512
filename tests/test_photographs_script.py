"""The benchmark of camera files, at a tiny size. It reaches into private parts. Its times are not checked."""

import sys
from importlib import import_module
from pathlib import Path

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the memory from /proc")
def test_every_case_runs_beside_its_rival(base_folders, monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples/benchmarks")
    monkeypatch.setattr("camera_files.LARGE", (400, 300))
    monkeypatch.setattr("camera_files.CLIP_SIZE", (64, 48))
    flags = ["--base", base_folders["vit"], "--images", "20", "--epochs", "1", "--minutes", "0.1"]
    monkeypatch.setattr(sys, "argv", ["photographs.py", *flags])
    import_module("photographs").main()
    output = capsys.readouterr().out
    assert all(part in output for part in ("for each thread", "ours, auto", "times as long", "frames are the same"))
