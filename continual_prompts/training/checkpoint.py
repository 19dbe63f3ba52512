"""The state of a task in training, in one safetensors file."""

import hashlib
import logging
from contextlib import suppress
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from ..learning.active_task import ActiveTask
from ..storage.files import PARTIAL_SUFFIX, write_atomically
from ..storage.tensor_files import serialise
from ..utils.tensors import Tensors, from_group, into_group

logger = logging.getLogger(__name__)

PATTERN = "checkpoint-*.safetensors"


class Checkpoint:
    """Named after all that decides the run's result, so that a run can resume from no checkpoint but its own."""

    def __init__(
        self, folder: str, run: str, active: ActiveTask, optimizer: torch.optim.Optimizer, scaler: torch.amp.GradScaler
    ) -> None:
        self.path = Path(folder).expanduser() / PATTERN.replace("*", run[:16])
        self.active = active
        self.optimizer = optimizer
        self.scaler = scaler
        self.processes = active.data.processes

    def save(self, steps_done: int) -> None:
        if self.processes.rank != 0:
            return
        tensors = into_group("trainable", self.active.trainable.state_dict())
        tensors |= into_group("scaler", {name: torch.tensor(value) for name, value in self.scaler.state_dict().items()})
        for index, state in self.optimizer.state_dict()["state"].items():
            tensors |= into_group(f"optimizer-{index}", state)
        tensors["run/steps_done"] = torch.tensor(steps_done)
        write_atomically(self.path, serialise({**tensors, "run/checksum": _checksum(tensors)}))

    def resume(self) -> int:
        """Restore the state, if there is one, and return the number of steps done."""
        # The main process reads for all, since machines need not share a disk.
        tensors = self.processes.gather(self._read() if self.processes.rank == 0 else None)[0]
        if tensors is None:
            return 0
        self.active.trainable.load_state_dict(from_group("trainable", tensors))
        self.scaler.load_state_dict({name: tensor.item() for name, tensor in from_group("scaler", tensors).items()})
        groups = {path.partition("/")[0] for path in tensors if path.startswith("optimizer-")}
        state = {int(group.removeprefix("optimizer-")): from_group(group, tensors) for group in groups}
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": state})
        steps_done = int(tensors["run/steps_done"])
        logger.warning("Resuming %s after step %d.", self.active.task.name, steps_done)
        return steps_done

    def _read(self) -> Tensors | None:
        if not self.path.exists():
            return None
        try:
            tensors = safetensors.torch.load(self.path.read_bytes())
            if torch.equal(tensors.pop("run/checksum"), _checksum(tensors)):
                return tensors
        except (SafetensorError, KeyError):
            pass
        logger.warning("The checkpoint %s is damaged, so the task starts again.", self.path)
        return None


def remove_checkpoints(folder: Path) -> None:
    for path in [*folder.glob(PATTERN), *folder.glob(f".{PATTERN}{PARTIAL_SUFFIX}")]:
        path.unlink()
    with suppress(OSError):  # it is absent, or holds something else too
        folder.rmdir()


def _checksum(tensors: Tensors) -> Tensor:
    return torch.tensor(list(hashlib.sha256(serialise(tensors)).digest()), dtype=torch.uint8)
