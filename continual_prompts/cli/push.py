"""`continual-prompts push`."""

from argparse import Namespace

from ..storage import hub
from .output import show


def push(options: Namespace) -> None:
    saved = hub.open_model(options.model)
    bundle = saved.bundle()  # the files go as they are, so the base model is not loaded
    url = hub.push(bundle, options.repo, private=options.private, token=None, message=None, folder_card=saved.card())
    result = {"commit": url}
    show(options.format, result, [result])
