"""`continual-prompts calibrate`."""

from argparse import Namespace
from dataclasses import asdict

from ..data.sources.splits import EVALUATION_SPLITS
from ..training.trainer import ContinualTrainer
from .inputs import read_data
from .models import accelerator_for, changed_model, name_device
from .output import show


def calibrate(options: Namespace) -> None:
    with changed_model(options) as model:
        images = read_data(options, options.data, options.split or EVALUATION_SPLITS, model.preprocessing)
        report = ContinualTrainer(model, accelerator=accelerator_for(options)).calibrate(images, options.max_error)
    name_device(model)
    lines = [
        f"Saved the threshold {report.threshold:.3f}, for at most {100 * report.max_error:g}% errors.",
        f"Coverage: {report.coverage:.1%} of the {report.images - report.unknown_images} images of taught classes get "
        f"a label. {report.error:.1%} of all labels are wrong.",
    ]
    if report.unknown_images:
        lines.append(f"Of {report.unknown_images} images of other classes, {report.unknown_accepted} still get one.")
    lines.append("predict now uses it. After any change of the model, calibrate again to renew the promise.")
    show(options.format, asdict(report), [asdict(report)] if options.format == "csv" else [], "\n".join(lines))
