"""Changing what the model knows, with no training."""

import logging
from collections.abc import Iterable
from typing import Any

from ..data.loading import images_for, unlabelled_images
from ..data.names import RETIRED, clean_name
from ..editing import classes as edits
from ..editing import corrections as mending
from ..editing.corrections import MendingReport
from ..learning.records import with_named_classes
from .core import ModelCore

logger = logging.getLogger(__name__)


class Upkeep(ModelCore):
    def add_examples(self, data: Any) -> MendingReport:
        """Count a few labelled images at once, with no training and no new task. The last task can still be undone.

        An image that the model learned under another label is relabelled. A new label makes a new class.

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
            mending.require_gaussian(self.method, "add examples", "This one can learn them as a task.")
            images = images_for(self.preprocessing, data)
            state, report = mending.with_examples(self.method, self.preprocessing, images)
            self.commit(state)
        return report

    def forget(self, images: Any) -> MendingReport:
        """Take learned images out of the classifier. A class goes with its last image.

        Their part in their task's prompts and LoRA stays, until that task is undone.

        Args:
            images: A list of images and folders, or one folder or data set. Their labels do not matter.

        Returns:
            Which images were forgotten, and which the model never learned. A warning names the latter too.

        Raises:
            ValueError: If the classifier is not "gaussian", or the model would be left with no class.
            UnreadableImageError: If an image is missing or damaged. Nothing is forgotten then.

        Example:
            ```python
            print(model.forget(["mug.jpg"]).unknown)
            ```
        """
        with self.changing("forget"):
            mending.require_gaussian(self.method, "forget images")
            given = unlabelled_images(images, self.preprocessing)
            state, report = mending.without_images(self.method, self.preprocessing, given)
            self.commit(state)
        if unknown := report.unknown:
            more = f" and {len(unknown) - 5} more" if len(unknown) > 5 else ""
            logger.warning("The model has not learned %s%s.", ", ".join(unknown[:5]), more)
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
            self.commit(mending.without_task(self.method, name))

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
            self.commit(mending.without_last_task(self.method))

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
        name = clean_name(name)
        new_name = clean_name(new_name)
        if self._relabel(name, new_name):
            way_back = "load a copy of the model from before this change"
            if self.config.classifier == "gaussian":
                way_back = f"give its images the label {name!r} again, with `correct` or add_examples"
            logger.warning("Merged %r into %r. Undo does not part them; for that, %s.", name, new_name, way_back)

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
        self._relabel(name, RETIRED)

    def _relabel(self, name: str, new_name: str) -> bool:
        """Whether the model has a class less afterwards."""
        with self.changing("change a class") as state:
            edited = edits.relabel(state, name, new_name, self.method)
            self.commit(edited)
        return len(edited.class_names) < len(state.class_names)
