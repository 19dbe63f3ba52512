"""Predicting with an ONNX file. Nothing here imports torch or transformers, which take seconds to start."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from ..data.images.preprocessing import Preprocessing
from ..data.sources.folders import Images, listed_images
from ..data.squares import square_batches
from ..utils.extras import require_extra
from ..utils.settings import Count, Fraction, checked

BATCH_SIZE = 16


class ExportedModel:
    """A file from `export_onnx`, in onnxruntime on the CPU. It decodes and frames images as its model does.

    Args:
        path: The ONNX file.
        quick_start: For a few images only. The weights are not rearranged first, so each call is a little slower.

    Attributes:
        class_names: The model's.
        threshold: The least score that gets a label, or None if the model was not calibrated.

    Raises:
        ModuleNotFoundError: Without the `[onnx]` extra.
        FileNotFoundError: If there is no such file.
        ValueError: If it is damaged, or another program or release wrote it.

    Example:
        ```python
        export_onnx(model, "wildlife.onnx")
        print(ExportedModel("wildlife.onnx").predict(["heron.jpg"]))
        ```
    """

    def __init__(self, path: str | os.PathLike[str], *, quick_start: bool = False) -> None:
        require_extra("onnx", "onnxruntime", "ONNX files")
        from onnxruntime import InferenceSession, SessionOptions

        path = Path(path).expanduser()
        if not path.is_file():
            raise FileNotFoundError(f"There is no file {path}.")
        settings = SessionOptions()
        settings.add_session_config_entry("session.disable_prepacking", str(int(quick_start)))
        try:
            self._session = InferenceSession(path, settings, providers=["CPUExecutionProvider"])
        except Exception as error:  # onnxruntime's have no closer ancestor
            raise ValueError(f"{path} is damaged, or is no ONNX file: {error!s:.300}") from error
        metadata = self._session.get_modelmeta().custom_metadata_map
        if missing := {"class_names", "threshold", "preprocessing"} - metadata.keys():
            raise ValueError(f"{path} lacks the metadata entry {min(missing)}. Export its model again.")
        try:
            self.class_names: list[str] = json.loads(metadata["class_names"])
            self.threshold: float | None = checked("threshold", json.loads(metadata["threshold"]), Fraction | None)
            self.preprocessing = Preprocessing.from_dict(json.loads(metadata["preprocessing"]))
            if len(self.class_names) != self._session.get_outputs()[0].shape[1]:
                raise ValueError("class_names must have a name for each logit.")
        except (TypeError, ValueError) as error:
            raise ValueError(f"The metadata of {path} is damaged: {error}") from error
        (self._input,) = self._session.get_inputs()

    def predict(self, images: Images, top_k: int = 1, *, batch_size: int | None = None) -> list[list[dict[str, Any]]]:
        """Name the class of each image.

        Args:
            images: As for `ContinualModel.predict`, but no clips.
            top_k: How many classes to give for each image.
            batch_size: By default 16. It does not change the answers.

        Returns:
            For each image its `top_k` classes, best first, as a `Prediction` without its distance and reason.

        Raises:
            UnreadableImageError: If an image is missing or damaged, or is a clip.
        """
        top_k = checked("top_k", top_k, Count)
        batch_size = checked("batch_size", batch_size, Count | None) or BATCH_SIZE
        batch_size = 1 if self._input.shape[0] == 1 else batch_size  # an int8 file takes no more
        found = []
        for batch in square_batches(self.preprocessing, listed_images(images), batch_size, takes_clips=False):
            inputs = self._inputs(np.concatenate(list(batch.values())))
            logits, accepted = self._session.run(["logits", "accepted"], {self._input.name: inputs})
            found += [self._ranking(*image, top_k) for image in zip(logits, accepted, strict=True)]
        return found

    def _inputs(self, squares: np.ndarray) -> np.ndarray:
        """From uint8 [images, size, size, 3], which the file's own framing leaves as they are."""
        if self._input.name == "images":
            return squares
        settings = self.preprocessing
        levels = squares[..., :: -1 if settings.bgr else 1]
        return np.moveaxis((levels - np.array(settings.mean)) / settings.std, -1, 1).astype(np.float32)

    def _ranking(self, logits: np.ndarray, is_accepted: bool, top_k: int) -> list[dict[str, Any]]:
        scores = np.exp(logits - np.logaddexp.reduce(logits)).tolist()
        ranking: list[dict[str, Any]] = []
        for place in np.argsort(-logits, kind="stable")[:top_k]:
            name, score = self.class_names[place], scores[place]
            if is_accepted and (not ranking or score >= (self.threshold or 0)):
                ranking.append({"label": name, "score": score})
            else:
                ranking.append({"label": None, "score": score, "candidate": name})
        return ranking
