"""`continual-prompts push`."""

from argparse import Namespace

from ..storage import hub
from ..storage.state_files import for_inference
from .output import show


def push(options: Namespace) -> None:
    saved = hub.open_model(options.model)
    bundle = for_inference(saved) if options.inference_only else saved.bundle()  # neither loads the base model
    url = hub.push(bundle, options.repo, private=options.private, token=None, message=None, folder_card=saved.card())
    result = {"commit": url}
    show(options.format, result, [result])
