"""The pipeline, inference-only copies, and the example service."""

import io
import json
import runpy
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModel, ImageClassificationPipeline
from transformers.pipelines.pt_utils import KeyDataset
from waitress import wasyncore
from werkzeug.datastructures import FileStorage
from werkzeug.test import encode_multipart

from continual_prompts import AutoContinualModel
from continual_prompts.cli import main
from continual_prompts.serving.pipeline import pipeline

from .. import tiny
from ..tiny import TASKS, teach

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
    tensor = torch.tensor(np.asarray(image))
    with photo.open("rb") as file:
        for one in (
            photo,
            str(photo),
            photo.read_bytes(),
            file,
            image,
            np.asarray(image),
            tensor,
            tensor.permute(2, 0, 1),
        ):
            assert classify(one) == expected
    assert classify(images=photo) == expected and classify(tensor.permute(2, 0, 1)[None]) == [expected]
    with pytest.raises(ValueError, match="uint8"):
        classify(tensor / 255)


@pytest.mark.parametrize("function", ["softmax", "sigmoid", "none"])
def test_the_pipeline_takes_transformers_options(function, model):
    classify = pipeline(model, num_workers=2)
    answers = classify(IMAGES, function_to_apply=function, timeout=5, num_workers=0, top_k=2)
    for classes, logits in zip(answers, tiny.probe(model), strict=True):
        expected = ImageClassificationPipeline.postprocess(classify, {"logits": logits[None]}, function, top_k=7)
        scores = {one["label"]: one["score"] for one in expected}
        assert [one["score"] for one in classes] == pytest.approx(sorted(scores.values())[:-3:-1], abs=1e-3)
        assert all(one["score"] == pytest.approx(scores[one["label"]], abs=1e-3) for one in classes)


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
    assert classify.model is model and classify.model.config.id2label[0] == "wood ant"
    answers = classify(IMAGES)
    assert answers == model.predict(IMAGES, top_k=5) and None in [best["label"] for best, *_ in answers]


def test_the_commands_make_copies_that_only_predict(model, hub, tmp_path, capsys):
    source, copy = str(tmp_path / "model"), str(tmp_path / "copy")
    assert main(["export", source, copy, "--inference-only"]) == 0
    assert main(["push", source, "me/only-predicts", "--inference-only", "--public"]) == 0
    assert AutoContinualModel.from_pretrained(copy).predict(IMAGES) == model.predict(IMAGES)
    names = set(tiny.files_in(tmp_path / "copy"))
    assert names == set(hub.head("me/only-predicts")[1]) - {".gitattributes", "config.yaml"}
    assert not any(name.startswith(("statistics", "training")) for name in names)
    assert main(["export", source, source, "--inference-only"]) == 1 and "whole model" in capsys.readouterr().err
    assert main(["export", source, f"{copy}.onnx", "--inference-only"]) == 1


@pytest.fixture
def service(model, tmp_path):
    service = runpy.run_path(Path(__file__).parents[2] / "examples/serve.py")["Service"](tmp_path / "model", port=0)
    thread = threading.Thread(target=service.server.run, daemon=True)
    thread.start()
    yield service
    service.server.task_dispatcher.shutdown()
    service.server.trigger.pull_trigger(lambda: wasyncore.close_all(service.server._map))
    thread.join()


def post(service, body, content_type="application/x-www-form-urlencoded"):
    """By default with the type that curl gives."""
    with closing(HTTPConnection("127.0.0.1", int(service.server.effective_port), timeout=120)) as connection:
        connection.request("POST", "/", body, {"Content-Type": content_type})
        response = connection.getresponse()
        return response.status, json.load(response)


def test_the_service_answers_every_request(service, model, photo):
    def upload(count):
        boundary, body = encode_multipart({"image": [FileStorage(io.BytesIO(image), "a.png") for _ in range(count)]})
        return post(service, body, f"multipart/form-data; boundary={boundary}")

    image, expected = (
        photo.read_bytes(),
        (200, [one | {"version": model.version} for one in model.predict([photo], top_k=3)[0]]),
    )
    with ThreadPoolExecutor(64) as clients:
        assert list(clients.map(lambda _: post(service, image), range(320))) == [expected] * 320
    assert upload(1) == expected and upload(2) == (400, {"error": "Send one file, not 2."})
    assert post(service, b"no image")[0] == post(service, b"")[0] == 400
    assert post(service, bytes(2**25 + 1)) == (413, {"error": "Send at most 33,554,432 bytes."})


def test_the_service_takes_up_a_new_model_unless_it_is_broken(service, model, photo, tmp_path, caplog):
    folder, image = tmp_path / "model", photo.read_bytes()
    old_answer = post(service, image)
    teach(model, [["yak"]]).save_pretrained(folder)
    (task_file,) = folder.glob("tasks/001-*")
    task_file.rename(tmp_path / "still-copying")
    service.refresh()
    assert post(service, image) == old_answer and task_file.name in caplog.text

    (tmp_path / "still-copying").rename(task_file)
    service.refresh()
    best = post(service, image)[1][0]
    assert best["label"] == "yak" and best["version"] == model.version != old_answer[1][0]["version"]
