"""The baseline for speed: RainbowPrompt's procedure as its paper states it, in float32 with eager attention."""

import copy
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from continual_prompts import load_images
from continual_prompts.backbones.prompts import Prefix

BATCH_SIZE = 16


class LiteralRainbowPrompt:
    """Drives the parts of `model`, which has classifier="paper", without any of the library's short cuts."""

    def __init__(self, model, base):
        shared_weights = {id(parameter): parameter for parameter in base.parameters()}
        self.model = model
        self.base = copy.deepcopy(base, shared_weights)
        self.base.set_attn_implementation("eager")

    def begin_task(self, folder):
        self.images = load_images(folder)
        self.model.begin_task(self.images)

    def train_epoch(self):
        """A query pass and a prompted pass at every step, on whole images."""
        images = self.images
        learner = self.model.active_task.learner
        optimizer = torch.optim.Adam(learner.parameters())
        for rows in torch.randperm(len(images)).split(BATCH_SIZE):
            pixels = self._pixels([images.image(row) for row in rows.tolist()])
            labels = torch.tensor([images.class_names.index(images.labels[row]) for row in rows], device=pixels.device)
            matching = F.cosine_similarity(self._query(pixels), learner.embedding[None]).mean()
            logits = learner.head(self._prompted(pixels, learner.evolved_prompt()[None]))
            (F.cross_entropy(logits, labels) - 0.01 * matching).backward()
            optimizer.step()
            optimizer.zero_grad()

    @torch.no_grad()
    def predict(self, files):
        """Two full passes."""
        method = self.model.method
        for start in range(0, len(files), BATCH_SIZE):
            pixels = self._pixels(files[start : start + BATCH_SIZE])
            tasks = (self._query(pixels) @ F.normalize(method.stacked("key")).T).argmax(dim=1)
            method.head_logits(self._prompted(pixels, method.stacked("prompt")[tasks])).argmax(dim=1).tolist()

    def _pixels(self, images):
        return self.model.preprocess(images).to(self.model.device)

    def _query(self, pixels):
        return self.base(pixels).last_hidden_state[:, 0]

    def _prompted(self, pixels, prompts):
        prefixes = {layer: Prefix.halves(rows) for layer, rows in enumerate(prompts.unbind(dim=1))}
        with sdpa_kernel(SDPBackend.MATH), stock_matrix_products():
            return self.model.method.backbone.image(pixels, prefixes, read=slice(None))  # the whole last layer too


@contextmanager
def stock_matrix_products():
    enabled = torch.backends.mkldnn.enabled
    torch.backends.mkldnn.enabled = False
    try:
        yield
    finally:
        torch.backends.mkldnn.enabled = enabled
