"""The pipeline, inference-only copies, and the example service."""

import json
import runpy
import threading
from http.client import HTTPConnection
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModel, ImageClassificationPipeline
from transformers.pipelines.pt_utils import KeyDataset

from continual_prompts import AutoContinualModel
from continual_prompts.cli import main
from continual_prompts.serving.pipeline import pipeline

from . import tiny
from .tiny import TASKS, teach

IMAGES = tiny.probe_images()


@pytest.fixture
def model(base_folders, tmp_path):
    """Saved in `tmp_path / "model"`."""
    model = tiny.make_model("simplecil", AutoModel.from_pretrained(base_folders["vit"]), classifier="gaussian")
    teach(model, [TASKS[0] + TASKS[1] + TASKS[2]]).save_pretrained(tmp_path / "model")
    return model


@pytest.fixture
def photo(tmp_path):
    tiny.pictures("yak", 1, seed=1)[0].save(tmp_path / "yak.png")
    return tmp_path / "yak.png"


def test_the_pipeline_takes_one_image_of_any_kind(model, photo, tmp_path):
    classify = pipeline(tmp_path / "model", device="cpu")
    assert isinstance(classify, ImageClassificationPipeline) and "7 classes" in repr(classify)
    (expected,) = model.predict([photo], top_k=5)
    (image,) = tiny.pictures("yak", 1, seed=1)
    with photo.open("rb") as file:
        for one in (photo, str(photo), photo.read_bytes(), file, image, np.asarray(image)):
            assert classify(one) == expected
    assert classify(images=photo) == expected


def test_the_pipeline_stops_at_a_data_sets_length_and_refuses_a_missing_gpu(model):
    images = tiny.probe_images()

    class Repeating(torch.utils.data.Dataset):
        def __len__(self):
            return 3

        def __getitem__(self, index):
            return images[index % 3]

    assert list(islice(pipeline(model)(Repeating(), top_k=1), 9)) == model.predict(images[:3])
    with pytest.raises(ValueError, match="Cannot use the device"):
        pipeline(model, device=3)


def test_the_pipeline_takes_lists_and_streams(model):
    classify = pipeline(model, top_k=2, batch_size=4)
    expected = model.predict(IMAGES, top_k=2, batch_size=4)
    assert classify(IMAGES) == classify(np.stack(IMAGES)) == expected and classify([]) == []
    assert list(classify(KeyDataset([{"image": image} for image in IMAGES], "image"))) == expected
    remaining = iter(IMAGES)
    assert next(classify(remaining)) == expected[0] and len(list(remaining)) == len(IMAGES) - 4


def test_a_calls_options_come_before_the_pipelines(model):
    classify = pipeline(model, top_k=2, threshold=0.6)
    answers = classify(IMAGES, top_k=3, classes=["ant", "bee", "dog"])
    assert answers == model.predict(IMAGES, top_k=3, threshold=0.6, classes=["ant", "bee", "dog"])
    assert answers[0][0]["label"] == "ant" and answers[0][1]["candidate"] in ("bee", "dog")
    with pytest.raises(ValueError, match=r"no pipeline option 'topk'\. Did you mean 'top_k'"):
        classify(IMAGES, topk=1)
    with pytest.raises(ValueError, match="cuda:7"):
        pipeline(model, device="cuda:7")


def test_the_pipeline_follows_its_model(model):
    classify = pipeline(model)
    model.rename_class("ant", "wood ant")
    tiny.trainer_for(model).calibrate(tiny.dataset(model.class_names[1:], 10, seed=5), max_error=0.2)
    answers = classify(IMAGES)
    assert answers == model.predict(IMAGES, top_k=5) and None in [best["label"] for best, *_ in answers]


def test_the_commands_make_copies_that_only_predict(model, hub, tmp_path, capsys):
    source, copy = str(tmp_path / "model"), str(tmp_path / "copy")
    assert main(["export", source, copy, "--inference-only"]) == 0
    assert main(["push", source, "me/only-predicts", "--inference-only"]) == 0
    assert AutoContinualModel.from_pretrained(copy).predict(IMAGES) == model.predict(IMAGES)
    names = set(tiny.files_in(tmp_path / "copy"))
    assert names == set(hub.head("me/only-predicts")[1]) - {".gitattributes"}
    assert not any(name.startswith(("statistics", "training")) for name in names)
    assert main(["export", source, source, "--inference-only"]) == 1 and "whole model" in capsys.readouterr().err
    assert main(["export", source, f"{copy}.onnx", "--inference-only"]) == 1


def test_the_service_takes_up_a_new_model_unless_it_is_broken(model, photo, tmp_path, caplog):
    def post(body, headers=None):
        connection = HTTPConnection("127.0.0.1", service.server_port)
        connection.request("POST", "/", body, headers or {})
        response = connection.getresponse()
        return response.status, json.load(response)

    folder, image = tmp_path / "model", photo.read_bytes()
    with runpy.run_path(Path(__file__).parents[1] / "examples/serve.py")["Service"](folder, port=0) as service:
        threading.Thread(target=service.serve_forever, args=(0.01,), daemon=True).start()
        old_answer = post(image)
        assert old_answer == (200, model.predict([photo], top_k=3)[0])
        assert post(b"no image")[0] == post(b"", {"Content-Length": 2**40})[0] == 400

        teach(model, [["yak"]]).save_pretrained(folder)
        (task_file,) = folder.glob("tasks/001-*")
        task_file.rename(tmp_path / "still-copying")
        service.refresh()
        assert post(image) == old_answer and task_file.name in caplog.text

        (tmp_path / "still-copying").rename(task_file)
        service.refresh()
        assert post(image)[1][0]["label"] == "yak"
        service.shutdown()
