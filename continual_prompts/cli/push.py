"""`continual-prompts push`."""

from argparse import Namespace

from ..storage import hub
from .output import show


def push(options: Namespace) -> None:
    bundle = hub.open_model(options.model).bundle()  # the files go as they are, so the base model is not loaded
    result = {"commit": hub.push(bundle, options.repo, private=options.private, token=None, message=None)}
    show(options.format, result, [result])
