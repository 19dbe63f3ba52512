"""Learning a task in a training loop of your own."""

from typing import Any

from ..data.loading import images_for
from ..learning.active_task import ActiveTask
from ..learning.adaptation import Outcome
from ..utils.processes import Processes
from .core import ModelCore


class OwnLoop(ModelCore):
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
            ```
        """
        with self.changing("begin another"):
            images = images_for(self.preprocessing, data)
            active = ActiveTask.begin(
                self.method, self.preprocessing, images, name, processes or Processes(), same_classes
            )
            self.active_task = active.train(self.training)

    def set_progress(self, share: float) -> None:
        """Tell the method how far the task is. Some have phases, such as a gate that hardens.

        Args:
            share: Of the task's steps that are done, from 0 to 1.

        Raises:
            RuntimeError: If no task is open.

        Example:
            ```python
            model.set_progress(step / steps)
            ```
        """
        self._open_task().set_progress(share)

    def end_task(self, data: Any) -> Outcome | None:
        """Keep what was trained. If this fails, the model is as it was before `begin_task`.

        Args:
            data: The task's images again, from which the classifier learns.

        Returns:
            With `adapt_every_task`, what became of the features: "adapted", "too small" or "no gain".

        Raises:
            RuntimeError: If no task is open.
            ValueError: If the data has other classes than `begin_task` had.
            FloatingPointError: If training left weights that are not finite.

        Example:
            ```python
            model.end_task("photos/spring")
            ```
        """
        active = self._open_task()
        images = images_for(self.preprocessing, data)
        active.check_same_classes(images)
        try:
            self.commit(active.finish(images))
        finally:
            self.cancel_task()
        return active.outcome

    def cancel_task(self) -> None:
        """Go back to how the model was before `begin_task`.

        Example:
            ```python
            model.cancel_task()
            ```
        """
        self.active_task = None

    def print_trainable_parameters(self) -> None:
        """Print how many parameters train, and how many there are, as PEFT does.

        Example:
            ```python
            model.print_trainable_parameters()
            ```
        """
        trainable = sum(parameter.numel() for parameter in self.parameters() if parameter.requires_grad)
        total = sum(parameter.numel() for parameter in self.parameters())
        note = "" if self.active_task else " (a task's parameters exist from begin_task to end_task)"
        share = 100 * trainable / total
        print(f"trainable params: {trainable:,} || all params: {total:,} || trainable%: {share:.4f}{note}")

    def _open_task(self) -> ActiveTask:
        if self.active_task is None:
            raise RuntimeError("No task is open. Call begin_task first.")
        return self.active_task
