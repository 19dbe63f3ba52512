"""Predicting with an ONNX file, without torch."""

import json
import subprocess
import sys

import onnx
import pytest

from continual_prompts import ExportedModel, UnreadableImageError, export_onnx
from continual_prompts.cli import main

from .. import tiny
from ..data.test_clips import write_clip


@pytest.fixture(scope="module")
def model():
    model = tiny.teach(tiny.make_model("simplecil", classifier="gaussian"))
    model.calibrate(tiny.dataset(model.class_names, 20, seed=5), max_error=0.2)
    return model


@pytest.fixture(scope="module")
def file(model, tmp_path_factory):
    export_onnx(model, file := tmp_path_factory.mktemp("exported") / "model.onnx")
    return file


@pytest.fixture
def photos(tmp_path):
    for index, image in enumerate(tiny.probe_images()):
        image.resize((40 + index, 30)).save(tmp_path / f"{index:02}.jpg")
    return tmp_path


def assert_same(found, expected):
    assert {best["label"] is None for best, *_ in expected} == {False, True}
    for own, others in zip(found, expected, strict=True):
        for one, other in zip(own, others, strict=True):
            assert one == pytest.approx({key: other[key] for key in other.keys() - {"distance", "reason"}}, abs=1e-4)


@pytest.mark.parametrize("batch_size", [None, 1, 5])
def test_it_answers_as_its_model_does(model, file, photos, batch_size):
    exported = ExportedModel(file)
    assert (exported.class_names, exported.threshold) == (model.class_names, model.threshold)
    assert_same(exported.predict(photos, 2, batch_size=batch_size), model.predict(photos, 2))


def test_files_of_pixel_values_and_of_int8_serve_too(model, photos, tmp_path_factory):
    file = tmp_path_factory.mktemp("exported") / "model.onnx"
    export_onnx(model, file, preprocess=False)
    assert_same(ExportedModel(file).predict(photos), model.predict(photos))
    export_onnx(model, file, int8=True)
    found = ExportedModel(file).predict(tiny.probe_images()[:5])
    assert [best["label"] or best["candidate"] for (best,) in found] == model.class_names


def test_neither_the_command_nor_the_class_imports_torch(model, file, photos):
    program = (
        "import sys; from continual_prompts import ExportedModel; from continual_prompts.cli import main; "
        "main(sys.argv[1:]); assert not {'torch', 'transformers'} & sys.modules.keys()"
    )
    command = [sys.executable, "-c", program, "predict", file, photos, "--format", "json"]
    results = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert_same([result["predictions"] for result in results], model.predict(photos))


@pytest.mark.parametrize("flags", ["--threshold 0", "--classes ant", "--precision bf16", "--device cuda", "--base x"])
def test_options_that_the_file_would_ignore_are_refused(file, photos, flags, capsys):
    assert main(["predict", str(file), str(photos), *flags.split()]) == 1
    assert f"{flags.split()[0]} needs the model's folder" in capsys.readouterr().err


def test_bad_input_is_named(file, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.onnx"):
        ExportedModel(tmp_path / "absent.onnx")
    (cut := tmp_path / "cut.onnx").write_bytes(file.read_bytes()[:1000])
    with pytest.raises(ValueError, match=r"cut\.onnx is damaged"):
        ExportedModel(cut)
    foreign = onnx.load(file)
    next(entry for entry in foreign.metadata_props if entry.key == "class_names").value = '["ant"]'
    onnx.save(foreign, tmp_path / "edited.onnx")
    with pytest.raises(ValueError, match=r"edited\.onnx is damaged: class_names"):
        ExportedModel(tmp_path / "edited.onnx")
    foreign.ClearField("metadata_props")
    onnx.save(foreign, tmp_path / "foreign.onnx")
    with pytest.raises(ValueError, match="lacks the metadata"):
        ExportedModel(tmp_path / "foreign.onnx")
    with pytest.raises(UnreadableImageError, match=r"cut\.onnx"):
        ExportedModel(file).predict([cut])


def test_a_clip_is_named_and_the_images_are_still_answered(file, photos, capsys):
    write_clip(photos / "05.mp4", tiny.pictures("ant"))
    assert main(["predict", str(file), str(photos), "--format", "jsonl"]) == 1
    output = capsys.readouterr()
    assert output.out.count("\n") == 14 and "05.mp4: it is a clip" in output.err
