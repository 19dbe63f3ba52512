"""`continual-prompts add-classes`."""

from argparse import Namespace
from pathlib import Path

from ..data.names import clean_name
from ..storage.folder import holds_model, locked, refuse_occupied
from ..training.config import TrainingConfig
from .edit import show_change
from .inputs import read_settings
from .models import new_model, saved_model

NEW_MODEL = {"method": "protps", "classifier": "gaussian", "base": "google/siglip-base-patch16-224"}


def add_classes(options: Namespace) -> None:
    folder = Path(options.model).expanduser()
    training = TrainingConfig.field_names()  # which a settings file that also serves `learn` may hold
    settings = {name: value for name, value in read_settings(options).items() if name not in training}
    names = list(dict.fromkeys(map(clean_name, options.names)))
    refuse_occupied(folder)
    created = None
    if not holds_model(folder):  # a mistake here leaves no folder behind
        created = new_model(NEW_MODEL | settings)
        created.add_classes(names, options.name)

    with locked(folder):
        if created and not holds_model(folder):
            model = created
        else:
            model = saved_model(folder, settings)
            model.add_classes(names, options.name)
        model.save_pretrained(folder)
    show_change(options, model, f"Added {len(names)} class(es) by name.")
