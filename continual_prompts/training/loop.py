"""The optimiser steps of one task."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import SGD, Adam, Optimizer

from ..data.batches import progress_bar
from ..learning.active_task import ActiveTask, sum_losses
from ..methods.base import Batch
from ..storage.tensor_files import serialise
from ..utils.tensors import Tensors
from .accelerators import log
from .checkpoint import Checkpoint
from .config import TrainingConfig, training_dtype
from .steps import Part, Steps, seeded

REPORT_STEPS = 10  # reading a loss waits for the device, so it is not done at every step
LEAST_LOSS_SCALE = 2**-8  # gradients that overflow float16 even at this scale have diverged
_OPTIMIZERS: dict[str, Callable[..., Optimizer]] = {"adam": Adam, "sgd": partial(SGD, momentum=0.9)}


def _options(handler: Any) -> dict[str, Any]:
    """What the user has set in one of the Accelerator's kwargs handlers."""
    return handler.to_kwargs() if handler else {}


class _Objective(nn.Module):
    def __init__(self, active: ActiveTask, dtype: torch.dtype, autocast_options: dict[str, Any]) -> None:
        super().__init__()
        self.trainable = active.trainable
        self.run_task = active.forward  # not the task itself, whose frozen modules would be wrapped too
        options = {"enabled": dtype != torch.float32} | autocast_options
        self.autocast = partial(torch.autocast, active.data.device.type, dtype, **options)

    def forward(self, batch: Batch, earlier_features: Tensor) -> tuple[Tensor, Tensors]:
        with self.autocast():
            _, losses = self.run_task(batch, earlier_features)
        # Distributed training waits for every parameter's gradient, so the unused ones get zeros.
        unused = sum(parameter.flatten()[0] for parameter in self.parameters())
        return sum_losses(losses) + 0 * unused, losses


class TrainingLoop:
    def __init__(self, active: ActiveTask, config: TrainingConfig, accelerator: Accelerator) -> None:
        self.active = active
        self.config = config
        self.accelerator = accelerator
        self.processes = active.data.processes
        device = active.data.device
        self.recipe = recipe = config.applied_to(active.method.recipe)
        accumulation = config.gradient_accumulation_steps or accelerator.gradient_accumulation_steps
        self.steps = Steps(active, config.seed, recipe.batch_size, accumulation, recipe.augmentation)
        self.step_count = config.step_count(recipe, len(active.training_data), self.steps.images_per_step)
        self.dtype = training_dtype(config.precision, accelerator.mixed_precision, device)
        scale = self.steps.images_per_step / recipe.rate_batch_size if recipe.rate_batch_size else 1
        groups = active.trainable.parameter_groups(scale * recipe.learning_rate, config.lora_learning_rate)
        self.optimizer = _OPTIMIZERS[recipe.optimizer](groups, weight_decay=recipe.weight_decay, fused=True)
        self.peak_rates = [group["lr"] for group in self.optimizer.param_groups]
        # Not the Accelerator's, which has one precision for good, and would carry its scale from task to task.
        scaling = _options(accelerator.scaler_handler)
        self.scaler = torch.amp.GradScaler(device.type, **{"enabled": self.dtype == torch.float16} | scaling)
        self.recent_losses: list[Tensors] = []

    def run(self) -> dict[str, float]:
        """Train, and return the mean losses of the last steps."""
        config = self.config
        run = self._run_digest()
        self.processes.check_agree(run)
        folder = config.checkpoint_dir
        checkpoint = Checkpoint(folder, run, self.active, self.optimizer, self.scaler) if folder else None
        start = checkpoint.resume() if checkpoint else 0
        losses = {}
        steps = self.steps.between(start, self.step_count)
        bar = progress_bar(steps, self.active.task.name, self.step_count, brief=False, initial=start)
        objective = self._objective()
        encoder = self.active.method.backbone.image
        training = encoder.training_steps(gradient_checkpointing=config.gradient_checkpointing, compiled=config.compile)
        with bar, training, torch.enable_grad():
            for step, parts in enumerate(bar, start):
                self._step(objective, step, parts)
                done = step + 1
                last = done == self.step_count
                saving = checkpoint and (last or done % config.checkpoint_steps == 0)
                if last or saving or done % REPORT_STEPS == 0:
                    losses = self._mean_losses(done)
                    bar.set_postfix(loss=f"{losses['total']:.3f}", refresh=False)
                    logged = {f"loss/{name}": loss for name, loss in losses.items()}
                    log(self.accelerator, logged, self.active.plan.before.steps_taken + done)
                if checkpoint and saving:
                    checkpoint.save(done)
        return losses

    def _step(self, objective: nn.Module, step: int, parts: list[Part]) -> None:
        progress = step / self.step_count
        for group, peak in zip(self.optimizer.param_groups, self.peak_rates, strict=True):
            group["lr"] = peak * self.active.learner.schedule(progress)
        with seeded(*self.steps.key, "progress", step):
            self.active.set_progress(progress)
        losses = self._backward(objective, step, parts)
        # The usual answer to an overflow is to skip the step. But a short task has none to spare, and fused SGD
        # leaves its momentum uninitialised if the first is skipped. So the step is repeated at a lower scale.
        while self._unscale_finds_overflow():
            if self.scaler.get_scale() < LEAST_LOSS_SCALE:
                raise self._divergence(step + 1)
            self.optimizer.zero_grad()
            losses = self._backward(objective, step, parts)
        self.recent_losses += losses
        if self.recipe.max_grad_norm:
            nn.utils.clip_grad_norm_(self.active.trainable.parameters(), self.recipe.max_grad_norm)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def _backward(self, objective: nn.Module, step: int, parts: list[Part]) -> list[Tensors]:
        """Compute the step's scaled gradients, and return each part's share of its losses."""
        shares = []
        for part in parts:
            with (
                seeded(*self.steps.key, "step", step),
                nullcontext() if part is parts[-1] else self.accelerator.no_sync(objective),
            ):
                loss, losses = objective(part.batch, part.earlier_features)
                # The weights already make a mean over the step's images, so undo the averaging over processes.
                self.scaler.scale(loss * part.weight * self.processes.size).backward()
            weighted = {name: value.detach() * part.weight for name, value in losses.items()}
            shares.append(weighted | {"steps": torch.tensor(part.weight)})
        return shares

    def _unscale_finds_overflow(self) -> bool:
        """Only float16 has a scale, and waits for the device here. All processes see the same gradients."""
        scale = self.scaler.get_scale()
        self.scaler.unscale_(self.optimizer)
        self.scaler.update()
        return self.scaler.get_scale() < scale

    def _divergence(self, steps_done: int) -> FloatingPointError:
        return FloatingPointError(
            f"The loss of {self.active.task.name} is not finite by step {steps_done}. "
            'Try a lower learning rate, or precision="fp32".'
        )

    def _mean_losses(self, steps_done: int) -> dict[str, float]:
        """Over all processes since the last call. Every process raises if any saw a loss that is not finite."""
        own = [{name: float(value) for name, value in losses.items()} for losses in self.recent_losses]
        self.recent_losses.clear()
        sums: dict[str, float] = defaultdict(float)
        for losses in (losses for process in self.processes.gather(own) for losses in process):
            for name, value in losses.items():
                sums[name] += value
        steps = sums.pop("steps")
        total = sum(sums.values())
        if not math.isfinite(total):
            raise self._divergence(steps_done)
        return {name: value / steps for name, value in {"total": total, **sums}.items()}

    def _objective(self) -> nn.Module:
        """Not by `accelerator.prepare`, which keeps every task's parameters, and saves them with the caller's state."""
        objective = _Objective(self.active, self.dtype, _options(self.accelerator.autocast_handler)).train()
        if self.processes.size == 1:
            return objective
        handler = self.accelerator.ddp_handler
        wrapped = DistributedDataParallel(objective, **_options(handler))
        if handler:
            handler.register_comm_hook(wrapped)
        return wrapped

    def _run_digest(self) -> str:
        active = self.active
        config = self.config
        schedule = (config.seed, self.peak_rates, self.recipe, self.step_count, self.steps.images_per_step)
        subject = (active.method.config, active.data.preprocessing, active.method.backbone.identity.fingerprint.signs)
        classes = (active.method.class_names, active.data.images.digest)
        digest = hashlib.sha256(repr((schedule, subject, self.scaler.is_enabled(), classes)).encode())
        for tensors in active.plan.before.task_tensors:
            digest.update(serialise(tensors))
        return digest.hexdigest()
