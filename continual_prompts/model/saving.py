"""Saving the model, to a folder or to the Hub."""

import os
from dataclasses import replace
from pathlib import Path

from ..methods.registry import method_for
from ..storage import folder, hub
from ..storage.files import Bundle
from ..storage.manifest import setting_checksums
from ..storage.state_files import bundle_state
from ..utils.processes import is_main_process
from .core import ModelCore


class Saving(ModelCore):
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

    def bundle(self, *, inference_only: bool = False) -> Bundle:
        """The model's files."""
        method = self.method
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
