"""`ContinualModel`, and the ways to get one."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import Tensor, nn

from .backbones.backbone import Backbone
from .backbones.loading import load_again, load_base, load_processor, load_tokenizer
from .data.images.preprocessing import Preprocessing
from .data.labelled import LabelledImages
from .data.loading import heap_for, images_for, images_to_learn, unlabelled_images
from .data.names import RETIRED, clean_name
from .data.passes import TaskImages, normalised, pixel_values
from .data.sources.folders import Images, listed_images
from .data.sources.splits import EVALUATION_SPLITS
from .data.sources.unlabelled import LazyImages, list_unlabelled
from .data.squares import square_batches
from .editing.classes_and_tasks import relabel, without_last_task, without_task
from .editing.corrections import MendingReport, with_examples, without_images
from .evaluation.accuracy import column_of, evaluate, for_card
from .evaluation.exam import Exam, Examiner
from .evaluation.report import EvaluationReport
from .evaluation.thresholds import CalibrationReport, ErrorRate, calibrate
from .learning.active_task import ActiveTask, Outcome, sum_losses
from .learning.modes import mode_for
from .learning.plan import TaskPlan
from .learning.records import name_for_task, with_named_classes
from .learning.suspects import SuspectLabel, refuse_reused_names, suspect_labels
from .methods.base import Method, showing
from .methods.config import MethodConfig
from .methods.continual_lora import ContinualLoraConfig
from .methods.presets import DEFAULT_PRESET, preset_settings
from .methods.registry import build_method, method_for, method_named
from .predicting.outputs import ContinualOutput, Prediction, predictions
from .predicting.predictor import Predictor
from .state.acceptance import STALE
from .state.model_state import ModelState
from .storage import folder, hub
from .storage.files import Bundle
from .storage.manifest import Measurement, setting_checksums
from .storage.state_files import bundle_state, load_state, saved_tokenizer
from .survey.findings import Survey, survey
from .training.accelerators import default_accelerator, processes_of
from .training.config import TrainingConfig, checked_config
from .training.loop import TrainingLoop
from .training.steps import seeded
from .transfer.moving import KEPT_SETTINGS, moved_state, refuse_immovable
from .utils.devices import Precision, available_device, predicting_in, quickest_batch_size
from .utils.modules import CopyableLock
from .utils.processes import Processes, is_main_process
from .utils.settings import Count, Fraction, Index, checked

logger = logging.getLogger(__name__)

_WITHOUT_ADAPTER: ContextVar[frozenset[nn.Module]] = ContextVar("without_adapter", default=frozenset())


class ContinualModel(nn.Module):
    """A frozen base model, and all that it has been taught. It is a `torch.nn.Module`.

    Get a new one from `AutoContinualModel.from_preset` or `get_continual_model`, and a saved one from
    `AutoContinualModel.from_pretrained`.

    Example:
        ```python
        model = AutoContinualModel.from_preset("balanced")
        ContinualTrainer(model).train_task("photos/spring")
        print(model.predict(["heron.jpg"]))
        ```
    """

    def __init__(self, method: Method[Any], preprocessing: Preprocessing) -> None:
        super().__init__()
        self.preprocessing = preprocessing
        if preprocessing.resizes_positions:
            method.backbone.plain_image.fit_to(preprocessing.size, method.config.glance_size or 0)
        self.mode = mode_for(method)
        # It holds the state, so that a change is one assignment.
        self.predictor = self.mode.predictor(showing(method, self.mode.empty_state))
        self.active_task: ActiveTask | None = None  # from `begin_task` to `end_task`
        self._change_lock = CopyableLock()
        self.measurements: dict[tuple[str, ...], Measurement] = {}  # the last evaluation, by its state's history
        self._fix_settings()

    @property
    def config(self) -> MethodConfig:
        """The method's settings. Only a few can change once the model exists."""
        return self.method.config

    @property
    def class_names(self) -> list[str]:
        """The classes, in the order of the logits."""
        return (self.active_task or self.predictor).method.class_names

    @property
    def id2label(self) -> dict[int, str]:
        """Each class's name by its place among the logits, as transformers' classifiers have it."""
        return dict(enumerate(self.class_names))

    @property
    def label2id(self) -> dict[str, int]:
        """The reverse of `id2label`."""
        return {name: index for index, name in self.id2label.items()}

    @property
    def task_names(self) -> list[str]:
        """The tasks, oldest first."""
        open_tasks = [self.active_task.task.name] if self.active_task else []
        return self.state.task_names + open_tasks

    @property
    def threshold(self) -> float | None:
        """The least score that gets a label, from the last `calibrate`. None if there was none."""
        acceptance = self.state.acceptance
        return acceptance.score if acceptance else None

    @property
    def needs_calibrating(self) -> bool:
        """Whether the model has changed since `calibrate`. Its threshold still applies, but promises no error rate."""
        return self.predictor.is_stale

    @property
    def version(self) -> str:
        """Twelve characters that change with every task, edit and calibration, and stay the same over a save."""
        return self.state.digest[:12]

    @property
    def barely_shown_classes(self) -> list[str]:
        """The classes of which `move_to` had under three images. A dozen labelled ones take a class off this list."""
        return self.state.barely_shown_classes

    @property
    def device(self) -> torch.device:
        """Where the model computes. `model.to(device)` moves it."""
        return self.method.backbone.device

    # Predicting

    @torch.no_grad()
    def predict(
        self,
        images: Images,
        top_k: int = 1,
        threshold: float | None = None,
        batch_size: int | None = None,
        *,
        classes: Sequence[str] | None = None,
        precision: Precision = "fp32",
    ) -> list[list[Prediction]]:
        """Name the class of each image.

        Args:
            images: Paths of images or clips, PIL images, uint8 arrays in RGB (OpenCV's are BGR), bytes, base64 text or
                open files. Or a folder, whose images are taken in the order of their paths.
            top_k: How many classes to give for each image.
            threshold: A class with a lower score gets no label. By default, the one that `calibrate` chose, if any.
                A calibrated model also withholds the labels of an image that is far from all classes, unless this is 0.
            batch_size: By default 16 on a CPU, and 64 on a GPU. It does not change the answers.
            classes: Answer among these alone. Their scores then sum to 1.
            precision: Of the backbone: "fp32", "bf16", "fp16", or "auto" for the quickest that the device has.

        Returns:
            For each image, its `top_k` classes, best first.

        Raises:
            UnreadableImageError: If an image is missing or damaged.
            ValueError: If the model has no classes yet, or `classes` names one that it lacks.

        Example:
            ```python
            model.predict(["heron.jpg"], top_k=2)
            # [[{"label": "heron", "score": 0.94, "distance": 0.9}, {"label": "egret", "score": 0.05, ...}]]
            ```
        """
        self._require_adapter("predict")
        top_k = checked("top_k", top_k, Count)
        threshold = checked("threshold", threshold, Fraction | None)
        return predictions(self.predictor, self._batches(images, batch_size), top_k, threshold, classes, precision)

    @torch.no_grad()
    def embed(self, images: Images, batch_size: int | None = None, *, precision: Precision = "fp32") -> Tensor:
        """The adapted base's features, for searching, clustering or a classifier of your own.

        They change whenever a task adapts the model, so compare only those from one state of it.

        Args:
            images: As for `predict`, with the same errors.
            batch_size: As for `predict`.
            precision: As for `predict`.

        Returns:
            Float32 [images, size] on the CPU. Each row has length 1, so a product of two is their cosine.

        Example:
            ```python
            features = model.embed(["heron.jpg", "egret.jpg"])
            similarity = features[0] @ features[1]
            ```
        """
        predictor = self.predictor
        stock = predictor.method.backbone.plain_image
        encode = stock if self in _WITHOUT_ADAPTER.get() else predictor.queries
        size = stock.feature_size
        features = [torch.empty(0, size)]
        for batch in self._batches(images, batch_size):
            with predicting_in(precision, self.device):
                features.append(F.normalize(encode(batch)[:, :size].float()).cpu())
        return torch.cat(features)

    @contextmanager
    def disable_adapter(self) -> Iterator[None]:
        """In this block, `embed` gives the base's stock features, with no LoRA and no prompt.

        The classes are known only in the adapted features, so predicting and learning raise a `RuntimeError` there.
        Other threads are not affected. The position embeddings stay as the model resized them.

        Yields:
            Nothing.

        Example:
            ```python
            with model.disable_adapter():
                stock = model.embed(["heron.jpg"])
            ```
        """
        token = _WITHOUT_ADAPTER.set(_WITHOUT_ADAPTER.get() | {self})
        try:
            yield
        finally:
            _WITHOUT_ADAPTER.reset(token)

    def preprocess(self, images: Images) -> Tensor:
        """Turn images into what the model takes when it is called.

        Args:
            images: As for `predict`, with the same errors.

        Returns:
            Float32 [images, 3, size, size] on the CPU, or with a clip among them [images, frames, 3, size, size].

        Example:
            ```python
            logits = model(model.preprocess(["heron.jpg"])).logits
            ```
        """
        return pixel_values(self.preprocessing, listed_images(images))

    def forward(self, pixel_values: Tensor, labels: Tensor | None = None) -> ContinualOutput:
        """Logits, and a loss. Between `begin_task` and `end_task`, only the open task's classes compete.

        Args:
            pixel_values: From `preprocess`.
            labels: Each image's place in `class_names`.

        Returns:
            The logits, and with `labels` the loss. `ContinualOutput` has an example.

        Raises:
            ValueError: If `pixel_values` has another shape, or a label is not of the open task.
        """
        self._require_adapter("call the model")
        size = self.preprocessing.size
        if (
            pixel_values.ndim not in (4, 5)
            or pixel_values.shape[-3:] != (3, size, size)
            or not pixel_values.is_floating_point()
        ):
            raise ValueError(f"pixel_values must be float [images, 3, {size}, {size}], as preprocess() makes them.")
        pixel_values = pixel_values.to(self.device, torch.float32)
        if active := self.active_task:
            own_labels = None if labels is None else active.own_labels(labels)
            own_logits, losses = active.own_loop_step(pixel_values, own_labels)
            logits = active.among_all_classes(own_logits)
        else:
            logits = self.predictor.answer(pixel_values).logits
            losses = {} if labels is None else {"classification": F.cross_entropy(logits, labels.to(self.device))}
        return ContinualOutput(logits) if labels is None else ContinualOutput(logits, sum_losses(losses), losses)

    # Measuring

    def evaluate(
        self,
        data: Any,
        classes: Sequence[str] | None = None,
        *,
        by: str | Sequence[str] | None = None,
        examiner: Examiner | None = None,
    ) -> EvaluationReport:
        """Measure the accuracy, and list the mistakes. The model card quotes the last evaluation among all classes.

        Args:
            data: Labelled images: anything that `load_images` reads. Of data with splits, the test split.
            classes: Only these compete, and only their images count. By default, all that the model has.
            by: A column of the data, such as "camera", to give the accuracy for each of its values.
                Or those values themselves, one for each row.
            examiner: A trainer passes its own, to share the work among processes and to reuse features.

        Returns:
            The accuracies, and every wrong image.

        Raises:
            ValueError: If the data cannot be read, lacks the column `by`, or has none of the model's classes.

        Example:
            ```python
            report = model.evaluate("test.csv", by="camera")
            print(report.accuracy, report.per_group)
            ```
        """
        groups = column_of(data, by) if isinstance(by, str) else by
        exam = self._exam(data, examiner)
        report = evaluate(exam, classes, groups)
        if classes is None:
            self.measurements = {exam.predictor.state.history: for_card(report, exam.data.images)}
        return report

    def calibrate(self, data: Any, max_error: float = 0.02, *, examiner: Examiner | None = None) -> CalibrationReport:
        """Choose the threshold that labels most images while at most `max_error` of the labels are wrong.

        `predict` then uses it, and also withholds the label of an image that is far from all classes. It is saved
        with the model. After a change of the model it still applies, but promises nothing until you calibrate again.

        Args:
            data: Held-out images like those that the model will meet. An image of a class that was never taught
                counts as an error if it gets a label.
            max_error: The share of labels that may be wrong, between 0 and 1.
            examiner: As for `evaluate`.

        Returns:
            The threshold, and the share of images that it labels. `CalibrationReport` has an example.

        Raises:
            ValueError: If the images are too few for the promise, or no threshold keeps it. Nothing changes then.
        """
        max_error = checked("max_error", max_error, ErrorRate)
        with self.changing("calibrate") as before:
            acceptance, report = calibrate(self._exam(data, examiner), max_error)
            self.commit(replace(before.recording("calibrate", repr(acceptance).encode()), acceptance=acceptance))
            if measurement := self.measurements.get(before.history):  # the answers themselves have not changed
                self.measurements = {self.state.history: measurement}
        return report

    def suspect_labels(self, data: Any) -> list[SuspectLabel]:
        """Find labels that look wrong, as `train_task` does, but learn nothing.

        Args:
            data: Labelled images: anything that `load_images` reads.

        Returns:
            The images whose labels look wrong, likeliest first.

        Example:
            ```python
            print([suspect.file for suspect in model.suspect_labels("photos/autumn")])
            ```
        """
        self._require_adapter("judge labels")
        predictor = self.predictor
        plan = TaskPlan.of(predictor.state, images_to_learn(self.preprocessing, data), sees_known=True)
        images = TaskImages(plan.taught, plan.labels, self.preprocessing, self.device, Processes())
        with_queries = images.with_queries(images.encode(predictor.queries), plan.is_new)
        return suspect_labels(plan, with_queries, predictor.method)

    @torch.no_grad()
    def survey(self, images: Any, budget: int = 20) -> Survey:
        """Sort unlabelled images: which are known, which form new classes, and which to label. Nothing is learned.

        It also works on a model with no class yet. An unreadable image is named in a warning, and skipped.

        Args:
            images: Whatever `predict` takes, or a folder, a list file or a data set. Their labels are ignored.
            budget: How many images to pick for labelling, up to 6,000.

        Returns:
            The findings. `Survey` has an example, and `write_survey_page` draws them.

        Raises:
            ValueError: If there are no images or over 200,000, or the classifier is not "gaussian".
        """
        self._require_adapter("survey")
        budget = checked("budget", budget, Index)
        if isinstance(images, LabelledImages):
            images = LazyImages(len(images), images.image)
        return survey(self.predictor, self.preprocessing, list_unlabelled(images), budget)

    # Editing

    def add_examples(self, data: Any) -> MendingReport:
        """Count a few labelled images at once, with no training and no new task. The last task can still be undone.

        An image that the model learned under another label is relabelled. A new label makes a new class,
        with a warning if it resembles a known one.

        Args:
            data: A list of `(image, label)`, or anything else that `load_images` reads.

        Returns:
            Which images were added, relabelled or known already.

        Raises:
            ValueError: If the classifier is not "gaussian", the model has no task yet, or an image has two labels.

        Example:
            ```python
            model.add_examples([("mug.jpg", "mug"), ("flask.jpg", "bottle")])
            ```
        """
        with self.changing("add examples"):
            images = images_to_learn(self.preprocessing, data)
            state, report = with_examples(self.method, self.preprocessing, images)
            self.commit(state)
        return report

    def forget(self, images: Any) -> MendingReport:
        """Take learned images out of the classifier. A class goes with its last image.

        Their part in their task's prompts and LoRA stays, until that task is undone. `MendingReport` has an example.

        Args:
            images: A list of images and folders, or one folder or data set. Their labels do not matter.

        Returns:
            Which images were forgotten, and which were never learned. A warning names the latter too.

        Raises:
            ValueError: If the classifier is not "gaussian", or the model would be left with no class.
            UnreadableImageError: If an image is missing or damaged. Nothing is forgotten then.
        """
        with self.changing("forget"):
            given = unlabelled_images(images, self.preprocessing)
            state, report = without_images(self.method, self.preprocessing, given)
            self.commit(state)
        return report

    def remove_task(self, name: str) -> None:
        """Take out any task's images, and the classes that it alone taught. The last task is simply undone.

        An earlier task's prompt and LoRA stay, because the later tasks were trained on top of them.

        Args:
            name: One of `task_names`.

        Raises:
            ValueError: If there is no such task, or it is not the last and the classifier is not "gaussian".

        Example:
            ```python
            model.remove_task("february")
            ```
        """
        with self.changing("remove a task"):
            self.commit(without_task(self.method, name, self.mode.empty_state))

    def undo_task(self) -> None:
        """Take back the last task, with its prompt and LoRA. What was renamed, corrected or forgotten since stays so.

        Raises:
            ValueError: If there is no task. Unless the classifier is "gaussian", also for a second undo in a row.

        Example:
            ```python
            model.undo_task()
            ```
        """
        with self.changing("undo"):
            self.commit(without_last_task(self.method, self.mode.empty_state))

    def add_classes(self, names: Iterable[str], task_name: str | None = None) -> None:
        """Learn classes from their names alone, as one task.

        With the Gaussian classifier, images that are taught before or afterwards sharpen a class.

        Args:
            names: The classes, in plain words.
            task_name: By default "task-1", "task-2" and so on.

        Raises:
            ValueError: Unless the method is ProTPS or zero-shot, on CLIP or SigLIP.

        Example:
            ```python
            model.add_classes(["heron", "barn owl"])
            ```
        """
        with self.changing("add classes"):
            self.commit(with_named_classes(self.method, names, task_name))

    def rename_class(self, name: str, new_name: str) -> None:
        """Give a class another name, or merge it into another class.

        Args:
            name: One of `class_names`.
            new_name: If the model has this class too, the two become one, and a warning says how to part them.

        Raises:
            ValueError: If there is no class `name`, or `new_name` differs from another class only in case or spaces.

        Example:
            ```python
            model.rename_class("ant", "wood ant")
            ```
        """
        with self.changing("change a class"):
            self.commit(relabel(self.method, name, clean_name(new_name)))

    def retire_class(self, name: str) -> None:
        """Never answer a class again. If it is taught again later, it starts afresh.

        Args:
            name: One of `class_names`.

        Raises:
            ValueError: If there is no such class, or it is the only one.

        Example:
            ```python
            model.retire_class("dodo")
            ```
        """
        with self.changing("change a class"):
            self.commit(relabel(self.method, name, RETIRED))

    def move_to(
        self,
        base: nn.Module | str | os.PathLike[str],
        images: Any,
        image_size: int | None = None,
        *,
        processor: Any = None,
        config: TrainingConfig | None = None,
        accelerator: Accelerator | None = None,
    ) -> "ContinualModel":
        """Teach another base, or another image size, all that this model knows. This model stays as it is.

        It takes a little longer than learning the images as a task would. A warning names the classes that they
        hardly show. Those are kept, and are the new model's `barely_shown_classes`.

        Args:
            base: An image encoder of transformers, or its Hub name or folder.
            images: Unlabelled ones, as for `survey`: a dozen of each class, or more. Unknown things are left out.
            image_size: By default, the new base's own.
            processor: As for `get_continual_model`.
            config: As for `ContinualTrainer`.
            accelerator: Likewise.

        Returns:
            A new model of the method "lora", with the same tasks and classes.

        Raises:
            ValueError: If the classifier is "paper", or the images of known classes are fewer than the classes.

        Example:
            ```python
            small = model.move_to("facebook/dinov2-small", "photos/held-out", image_size=112)
            ```
        """
        predictor = self.settled("move")
        refuse_immovable(predictor.state, predictor.method)
        config = checked_config(config)
        accelerator = accelerator or default_accelerator()
        if processes_of(accelerator).size > 1:
            raise ValueError("A model is moved in one process.")
        kept = {name: getattr(self.config, name) for name in KEPT_SETTINGS}
        if self.config.usual_glance_size(predictor.method.backbone) and not self.config.glance_size:
            kept["glance_size"] = 0  # it was turned off
        base = load_base(os.fspath(base)) if isinstance(base, str | os.PathLike) else base
        new = get_continual_model(base, ContinualLoraConfig(image_size=image_size, **kept), processor)
        new.to(accelerator.device)
        heap = heap_for(self.preprocessing, images)
        data = TaskImages(
            heap.checked_for(new.preprocessing), torch.empty(0), new.preprocessing, new.device, Processes()
        )

        def learn(labelled: LabelledImages) -> ModelState:
            plan = TaskPlan.of(new.state, labelled, sees_known=False)
            with seeded(config.seed, 0, "begin"):
                active = new.opened(plan, None, Processes(), same_classes=True)
            if active.is_worth_training:
                TrainingLoop(active, config, accelerator).run()
            return active.finish(plan)

        exam = Examiner(self.preprocessing, Processes()).exam(predictor, heap)
        with torch.inference_mode(False):
            new.commit(moved_state(exam, new.method, data, learn))
        return new

    # Saving and loading

    def save_pretrained(self, save_directory: str | os.PathLike[str], *, inference_only: bool = False) -> None:
        """Write the model to a folder. Of several processes, only the main one writes.

        Args:
            save_directory: A new or empty folder, or this model's own.
            inference_only: Write just what predicting needs: no hashes of images, and no local path. It cannot learn.

        Raises:
            FileExistsError: If the folder holds something else, or anything that this save would lose.
            RuntimeError: If a task is open.

        Example:
            ```python
            model.save_pretrained("wildlife")
            ```
        """
        self._require_no_open_task("save")
        if is_main_process():
            folder.write_folder(Path(save_directory).expanduser(), self.bundle(inference_only=inference_only))

    def push_to_hub(
        self,
        repo_id: str,
        *,
        private: bool | None = None,
        token: hub.Token = None,
        commit_message: str | None = None,
        inference_only: bool = False,
    ) -> str | None:
        """Upload what is new to the Hugging Face Hub, in one commit.

        Args:
            repo_id: Such as "me/wildlife". It is created if need be.
            private: Unless it is False, a new repository is private, and one that is public is refused.
            token: By default, the one that you logged in with.
            commit_message: By default, the numbers of tasks and classes.
            inference_only: As for `save_pretrained`.

        Returns:
            The commit's URL. Of several processes only the main one uploads, and the others get None.

        Raises:
            FileExistsError: If the repository holds something else, or changes that this model lacks.
            PermissionError: If the repository is public, and `private` is not False.
            OSError: If the Hub cannot be reached, or refuses.

        Example:
            ```python
            model.push_to_hub("me/wildlife")
            ```
        """
        self._require_no_open_task("push")
        if not is_main_process():
            return None
        bundle = self.bundle(inference_only=inference_only)
        return hub.push(bundle, repo_id, private=private, token=token, message=commit_message)

    @classmethod
    def from_pretrained(
        cls,
        base: nn.Module,
        path_or_repo: str | Path,
        *,
        revision: str | None = None,
        token: hub.Token = None,
        device: str | torch.device | None = None,
        compact: bool = False,
    ) -> Self:
        """Load a saved model onto a base that you already have.

        Args:
            base: It must have the weights that the model learned on.
            path_or_repo: A folder, or a repository on the Hub.
            revision: The repository's branch, tag or commit.
            token: For a private repository.
            device: Such as "cuda". By default, the one that `base` is on.
            compact: For serving many models from one base. The model copies none of the base's weights, and keeps its
                own in float16. It only predicts, and a little more slowly.

        Returns:
            The model.

        Raises:
            FileNotFoundError: If there is no saved model in that place.
            ValueError: If its files are damaged, `base` has other weights, or there is no such device.

        Example:
            ```python
            model = ContinualModel.from_pretrained(base, "wildlife")
            ```
        """
        device = None if device is None else available_device(device)
        saved = hub.open_model(path_or_repo, revision, token)
        manifest = saved.manifest
        _, config_class, method_class = method_named(manifest.method)
        method = build_method(
            config_class.from_dict(manifest.config), Backbone(base, reads_text=method_class.reads_text)
        )
        model = cls(method, manifest.preprocessing)
        method.backbone.adopt_identity(manifest.base)

        def was_saved_again() -> bool:
            return saved.is_local and hub.open_model(path_or_repo).manifest != manifest

        try:
            state = load_state(saved, model.state)
            if method.reads_text:
                method.backbone.text.set_tokenizer(saved_tokenizer(saved))
        except FileNotFoundError:
            if not was_saved_again():
                raise
        if was_saved_again():  # and may have deleted files that we have not got hold of
            return cls.from_pretrained(base, path_or_repo, device=device, compact=compact)
        model.predictor = model.predictor_for(state.compacted() if compact else state)
        if manifest.measurement:
            model.measurements = {state.history: manifest.measurement}
        return model if device is None else model.to(device)

    # A training loop of your own

    def begin_task(
        self, data: Any, name: str | None = None, *, same_classes: bool = False, processes: Processes | None = None
    ) -> None:
        """Add a task's classes and its trainable parameters. `ContinualTrainer` does this for you.

        Args:
            data: The task's labelled images: anything that `load_images` reads.
            name: By default "task-1", "task-2" and so on.
            same_classes: As for `ContinualTrainer.train_task`.
            processes: This process's rank and the number of processes, if several share the work.

        Raises:
            RuntimeError: If another task is open.
            ValueError: If the data cannot be read, or the name is taken.

        Example:
            ```python
            model.begin_task("photos/spring")
            optimizer = torch.optim.Adam([one for one in model.parameters() if one.requires_grad])
            for step, (pixel_values, labels) in enumerate(batches):
                model.set_progress(step / len(batches))
                model(pixel_values, labels).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            model.end_task("photos/spring")
            ```
        """
        with self.changing("begin another") as before:
            plan = TaskPlan.of(before, images_to_learn(self.preprocessing, data), sees_known=True)
            self.active_task = self.opened(plan, name, processes or Processes(), same_classes).train(self.training)

    def set_progress(self, share: float) -> None:
        """Tell the method how far the task is. Some have phases, such as a gate that hardens.

        Args:
            share: Of the task's steps that are done, from 0 to 1. `begin_task` shows a whole loop.

        Raises:
            RuntimeError: If no task is open.
        """
        self._open_task().set_progress(share)

    def end_task(self, data: Any) -> Outcome | None:
        """Keep what was trained. If this fails, the model is as it was before `begin_task`.

        Args:
            data: The task's images again, from which the classifier learns. `begin_task` shows a whole loop.

        Returns:
            With `adapt_every_task`, what became of the features: "adapted", "too small" or "no gain".

        Raises:
            RuntimeError: If no task is open.
            ValueError: If the data has other classes than `begin_task` had.
            FloatingPointError: If training left weights that are not finite.
        """
        active = self._open_task()
        plan = TaskPlan.of(active.plan.before, images_to_learn(self.preprocessing, data), sees_known=True)
        if set(plan.taught.class_names) != set(active.task.class_names):
            raise ValueError("end_task needs data with the same classes as begin_task had.")
        try:
            self.commit(active.finish(plan))
        finally:
            self.cancel_task()
        return active.outcome

    def cancel_task(self) -> None:
        """Go back to how the model was before `begin_task`."""
        self.active_task = None

    def print_trainable_parameters(self) -> None:
        """Print how many parameters train, and how many there are, as PEFT does."""
        trainable = sum(parameter.numel() for parameter in self.parameters() if parameter.requires_grad)
        total = sum(parameter.numel() for parameter in self.parameters())
        note = "" if self.active_task else " (a task's parameters exist from begin_task to end_task)"
        share = 100 * trainable / total
        print(f"trainable params: {trainable:,} || all params: {total:,} || trainable%: {share:.4f}{note}")

    # For the rest of the package

    @property
    def method(self) -> Method[Any]:
        return self.predictor.method

    @property
    def state(self) -> ModelState:
        return self.predictor.state

    @contextmanager
    def changing(self, action: str) -> Iterator[ModelState]:
        """The state to change. Another thread's change waits for this block, and its predictions do not."""
        self._require_adapter(action)
        with self._change_lock:
            self._require_no_open_task(action)
            if self.state.is_inference_only:
                raise ValueError(
                    "This copy of the model was loaded or saved only to predict. Load the whole one to change it."
                )
            yield self.state

    def settled(self, action: str) -> Predictor:
        """Today's predictor, for what reads the model and leaves it as it is."""
        self._require_adapter(action)
        self._require_no_open_task(action)
        return self.predictor

    def commit(self, state: ModelState) -> None:
        """Make `state` the model's, in one assignment."""
        was_stale = self.needs_calibrating
        self.predictor = self.predictor_for(state)
        if self.needs_calibrating and not was_stale:
            logger.warning(STALE)

    def predictor_for(self, state: ModelState) -> Predictor:
        return self.mode.predictor(showing(self.method, state))

    def opened(self, plan: TaskPlan, name: str | None, processes: Processes, same_classes: bool) -> ActiveTask:
        """The planned task, ready to train."""
        name = name_for_task(plan.before.task_names, name)
        plan.before.training.get()  # a damaged file must stop us now, and not after training
        images = TaskImages(plan.taught, plan.labels, self.preprocessing, self.device, processes)
        if not same_classes:
            refuse_reused_names(self.predictor, images, plan.is_new)
        return self.mode.task(self.method, plan, images, name)

    def bundle(self, *, inference_only: bool = False) -> Bundle:
        """The model's files."""
        method = self.method
        if method.state.is_compact:
            raise ValueError("This model was rounded by compact=True. Load it without that to save or push it.")
        name = method_for(self.config).name
        config = self.config.from_dict(self.config.to_dict()).to_dict()  # only what will load again
        fixed = {setting: value for setting, value in config.items() if setting not in self.config.adjustable}
        return bundle_state(
            replace(method.state, is_inference_only=True) if inference_only else method.state,
            tokenizer=method.backbone.text.tokenizer_json if method.reads_text else None,
            method=name,
            config=config,
            preprocessing=self.preprocessing,
            base=method.backbone.identity,
            setting_checksums=setting_checksums(name, fixed, self.preprocessing),
            measurement=self.measurements.get(method.state.history),
        )

    def __repr__(self) -> str:
        identity = self.method.backbone.identity
        parts = [
            f"method={method_for(self.config).name!r}",
            f"classifier={self.config.classifier!r}",
            f"base={identity.name or identity.architecture!r}",
            f"image_size={self.preprocessing.size}",
            f"classes={len(self.class_names)}",
            f"tasks={len(self.task_names)}",
            f"device={str(self.device)!r}",
        ]
        return f"{type(self).__name__}({', '.join(parts)})"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Behind `to`, `cuda`, `half` and their like."""
        if fn(torch.empty(0, dtype=torch.float32)).dtype != torch.float32:
            raise TypeError(
                "A continual model stays in float32, since what it has learned would not survive a cast. "
                "To predict in lower precision, wrap the call in torch.autocast."
            )
        with self._change_lock:
            super()._apply(fn, recurse)
            self.predictor = self.mode.predictor(self.method)  # the classifier follows the backbone's device
        return self

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *arguments: Any) -> None:
        """Only what is being trained may change. This runs before any child is loaded, so a refusal changes nothing."""
        for name, own in self.state_dict(keep_vars=True).items():
            given = state_dict.get(prefix + name)
            is_fixed = not (own.requires_grad or name.startswith("active_task.trainable."))
            if given is not None and is_fixed and not torch.equal(given.to(own.device), own):
                raise RuntimeError(
                    f"load_state_dict cannot change the base model or what has been learned ({name} differs). "
                    "Use save_pretrained and from_pretrained."
                )
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def get_extra_state(self) -> Tensor:
        """Puts a digest of all that was learned into the state dict, since most of it is not there itself."""
        return torch.tensor(list(bytes.fromhex(self.state.digest)), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        """There is nothing to set: it has been found equal to the model's own."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._fix_settings()

    def _fix_settings(self) -> None:
        self.config.fix(self.config.adjustable)
        self.preprocessing.fix()

    def _require_no_open_task(self, action: str) -> None:
        if active := self.active_task:
            raise RuntimeError(f"The task {active.task.name!r} is open. Call end_task or cancel_task, then {action}.")

    def _require_adapter(self, action: str) -> None:
        if not torch.compiler.is_compiling() and self in _WITHOUT_ADAPTER.get():
            raise RuntimeError(
                f"Under disable_adapter only embed works, since the classes are known in the adapted features. "
                f"Leave the block, then {action}."
            )

    def _open_task(self) -> ActiveTask:
        if self.active_task is None:
            raise RuntimeError("No task is open. Call begin_task first.")
        return self.active_task

    def _exam(self, data: Any, examiner: Examiner | None) -> Exam:
        self._require_adapter("evaluate")
        examiner = examiner or Examiner(self.preprocessing, Processes())
        return examiner.exam(self.predictor, images_for(self.preprocessing, data, EVALUATION_SPLITS))

    def _batches(self, images: Images, batch_size: int | None) -> Iterator[Tensor]:
        size = quickest_batch_size(self.device) if batch_size is None else checked("batch_size", batch_size, Count)
        for batch in square_batches(self.preprocessing, listed_images(images), size):
            yield normalised(self.preprocessing, list(batch.values()), self.device)


class AutoContinualModel:
    """Gets a model together with its base: a new one from a preset, or a saved one.

    Example:
        ```python
        new = AutoContinualModel.from_preset("balanced")
        model = AutoContinualModel.from_pretrained("me/wildlife", device="cuda")
        ```
    """

    @staticmethod
    def from_preset(name: str = DEFAULT_PRESET, **settings: Any) -> ContinualModel:
        """Make a model that knows no classes yet, on a tested base with its config.

        Args:
            name: "fast", "balanced" or "best". Predicting costs about 1, 3 and 5 units of time with them.
            **settings: Of `ContinualLoraConfig`, in place of the preset's own, such as `pixel_range`.

        Returns:
            The model, on the CPU.

        Raises:
            ValueError: If there is no such preset or setting.
            OSError: If the base cannot be downloaded.
        """
        values = preset_settings(name)
        base = values.pop("base")
        config = method_named(values.pop("method")).config_class.from_dict(values | settings)
        return get_continual_model(load_base(base), config)

    @staticmethod
    def from_pretrained(
        path_or_repo: str | Path,
        *,
        revision: str | None = None,
        token: hub.Token = None,
        device: str | torch.device | None = None,
    ) -> ContinualModel:
        """Load a saved model, and the base that it names.

        Args:
            path_or_repo: A folder, or a repository on the Hub.
            revision: The repository's branch, tag or commit.
            token: For a private repository or base.
            device: Such as "cuda". By default the CPU, from where a `ContinualTrainer` moves it to its own device.

        Returns:
            The model.

        Raises:
            FileNotFoundError: If there is no saved model in that place.
            ValueError: If its files are damaged, its base has no name to load it by, or there is no such device.
        """
        manifest = hub.open_model(path_or_repo, revision, token).manifest
        method_named(manifest.method)  # fail before the base is downloaded
        base = load_again(manifest.base, token)
        return ContinualModel.from_pretrained(base, path_or_repo, revision=revision, token=token, device=device)


def get_continual_model(
    model: nn.Module, config: MethodConfig, processor: Any = None, *, token: hub.Token = None
) -> ContinualModel:
    """Make a model that knows no classes yet.

    Args:
        model: An image encoder of transformers, such as DINOv2, ViT, CLIP or SigLIP. It stays unchanged.
        config: Chooses the method and its settings, such as `RainbowPromptConfig()`.
        processor: Says how images are resized and normalised. By default, the one that was published with `model`.
        token: For a private base, whose processor and tokenizer are then loaded with it.

    Returns:
        The model, on the device that `model` is on.

    Raises:
        ValueError: If the method, the processor or the image size does not suit the encoder, or some of its weights
            were newly initialised.

    Example:
        ```python
        base = AutoModel.from_pretrained("facebook/dinov2-small")
        model = get_continual_model(base, RainbowPromptConfig(image_size=112))
        ```
    """
    reads_text = method_for(config).method_class.reads_text
    backbone = Backbone(model, reads_text=reads_text)
    backbone.pin_origin(token)
    processor = load_processor(backbone.name, backbone.revision, token) if processor is None else processor
    if reads_text:
        backbone.text.set_tokenizer(load_tokenizer(processor, backbone.name, backbone.revision, token))
    preprocessing = Preprocessing.from_processor(processor, config.image_size, config.center_crop, config.pixel_range)
    backbone.image.check_size(preprocessing.size)
    return ContinualModel(build_method(replace(config, image_size=preprocessing.size), backbone), preprocessing)
