"""The commands and their flags. Nothing here may import torch."""

from argparse import ArgumentParser, BooleanOptionalAction
from typing import NoReturn

from .. import __version__

_DATA = "a folder per class, a CSV or JSON Lines list of files and labels, a Parquet file, or a Hub data set"
_FOLDER = "the model's folder"
_MAX_DROP = "save nothing if an earlier class loses more percentage points than this on --validation"
_PRECISION = "of the backbone; auto is the quickest that the device has (default: fp32)"
_SAME_CLASSES = "the known class names mean the same things, though their images look different"
_MODEL = "a saved model's folder, or its Hub repository"
_ANY_MODEL = "a saved model's folder, its Hub repository, or its exported FILE.onnx"


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see {self.prog} --help)\n")


def build_parser() -> ArgumentParser:
    parser = _Parser(prog="continual-prompts", description="Teach a vision model new classes, task after task.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(metavar="COMMAND", required=True)

    def command(name: str, run: str, summary: str, model: str | None = _MODEL, *more_formats: str) -> ArgumentParser:
        # Abbreviations would stop working whenever a flag is added.
        subparser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        subparser.set_defaults(run=run)
        if model:
            subparser.add_argument("model", metavar="MODEL_DIR", help=model)
        subparser.add_argument(
            "--format", choices=["table", "json", "csv", *more_formats], default="table", help="of the results"
        )
        return subparser

    learn = command("learn", ".learn:learn", "Create a model, or add a task to one.", _FOLDER)
    _add_data(learn, "train")
    learn.add_argument("--preset", metavar="NAME", help="a new model: fast, balanced (the default) or best")
    learn.add_argument("--base", help="in place of a preset: a new model's base, by Hub name or folder")
    learn.add_argument("--method", help="likewise, its method (default: rainbow; an unknown name lists all)")
    learn.add_argument("--epochs", type=int, metavar="N", help="passes over the task (default: the method's)")
    learn.add_argument("--seed", type=int, metavar="N", help="default: 0")
    learn.add_argument("--config", metavar="FILE.toml", help="any other method and training settings")
    learn.add_argument("--validation", metavar="DATA", help="show the accuracy on it, and how each class changed")
    learn.add_argument("--validation-image-folder", metavar="DIR", help="as --image-folder, for the validation list")
    learn.add_argument("--max-drop", type=float, metavar="POINTS", help=_MAX_DROP)
    learn.add_argument("--same-classes", action="store_true", help=_SAME_CLASSES)
    learn.add_argument("--dry-run", action="store_true", help="show the data, the base, the steps and the time")
    learn.add_argument("--tracker", metavar="NAME", help="log the losses to an Accelerate tracker, e.g. tensorboard")
    learn.add_argument("--log-dir", metavar="DIR", default="runs", help="the tracker's folder (default: runs)")

    add = command("add-classes", ".edit:add_classes", "Create or extend a model from names alone.", _FOLDER)
    add.add_argument("names", metavar="NAME", nargs="+", help='such as heron "barn owl"')
    add.add_argument("--base", help="a new model's CLIP or SigLIP (default: google/siglip-base-patch16-224)")
    add.add_argument("--method", help="a new model's method: protps (the default) or zero-shot")
    add.add_argument("--config", metavar="FILE.toml", help="any other settings of the method, such as class_texts")
    for creating in (learn, add):
        creating.add_argument("--name", help="the task's name (default: task-1, task-2, ...)")
        creating.add_argument("--image-size", type=int, metavar="N", help="a new model's input, in pixels")

    predict = command("predict", ".predict:predict", "Name the class of each image or clip.", _ANY_MODEL, "jsonl")
    predict.add_argument("images", metavar="FILE_OR_FOLDER", nargs="+")
    predict.add_argument("--top-k", type=int, metavar="K", default=1, help="classes for each image (default: 1)")
    predict.add_argument("--threshold", type=float, metavar="SCORE", help="give no label under this score, 0 to 1")
    predict.add_argument("--batch-size", type=int, metavar="N", help="default: 16 on a CPU, 64 on a GPU")
    predict.add_argument("--classes", metavar="CLASS", nargs="+", help="answer among these alone")
    predict.add_argument("--precision", choices=["fp32", "bf16", "fp16", "auto"], default="fp32", help=_PRECISION)
    _add_hardware(predict)

    evaluate = command("evaluate", ".evaluate:evaluate", "Measure accuracy on labelled images, and list the mistakes.")
    _add_data(evaluate, "test or validation")
    evaluate.add_argument("--by", metavar="COLUMN", help="also give the accuracy for each value of it, such as camera")
    evaluate.add_argument("--report", metavar="FILE.html", help="write a page with pictures of the worst mistakes")

    calibrate = command("calibrate", ".evaluate:calibrate", "Choose and save a threshold for an error rate.", _FOLDER)
    _add_data(calibrate, "test or validation")
    calibrate.add_argument("--max-error", type=float, metavar="SHARE", default=0.02, help="of labels (default: 0.02)")

    survey = command("survey", ".survey:survey", "Sort unlabelled images into known classes and new groups.")
    survey.add_argument("data", metavar="DATA", help="a folder, a list of files, a Parquet file, or a Hub data set")
    survey.add_argument("--budget", type=int, metavar="N", default=20, help="images to pick to label (default: 20)")
    survey.add_argument("--report", metavar="FILE.html", help="write a page on which to name the groups")
    survey.add_argument("--preset", metavar="NAME", help="if MODEL_DIR is yet to be created: fast, balanced or best")

    compare = command("compare", ".compare:compare", "Tell what changes from one model to another.", None)
    compare.add_argument("first", metavar="A", help=_MODEL)
    compare.add_argument("second", metavar="B", help="another, such as a newer one")
    _add_data(compare, "test or validation", f"{_DATA}; it need not have labels")
    compare.add_argument("--report", metavar="FILE.html", help="write a page with pictures of what changed")

    combine = command("combine", ".transfer:combine", "Make one model from several of one base.", None)
    combine.add_argument("output", metavar="OUT", help="a new folder")
    combine.add_argument("models", metavar="MODEL_DIR", nargs="+", help="two or more saved models")
    combine.add_argument("--images", metavar="DATA", help="a few hundred unlabelled ones from all their sites")
    combine.add_argument("--same-classes", action="store_true", help="classes of one name are the same things")

    move = command("move", ".transfer:move", "Teach another base all that a model knows, from unlabelled images.")
    move.add_argument("output", metavar="OUT", help="a new folder")
    move.add_argument("--base", required=True, help="the new base, by Hub name or folder")
    move.add_argument("--images", metavar="DATA", required=True, help="unlabelled ones: a dozen of each class, or more")
    move.add_argument("--image-size", type=int, metavar="N", help="in pixels (default: the new base's own)")
    move.add_argument("--old-base", metavar="DIR", help="the folder of the model's own base, if it has moved")
    move.add_argument("--epochs", type=int, metavar="N", help="passes over the images (default: as for a first task)")
    move.add_argument("--seed", type=int, metavar="N", default=0, help="default: 0")
    for unlabelled in (survey, combine, move):
        _add_columns(unlabelled, "all of a list, and train of a data set")
        _add_hardware(unlabelled)

    command("info", ".info:info", "Show a model's tasks, classes and files.")

    push = command("push", ".export:push", "Upload a model to the Hugging Face Hub.")
    push.add_argument("repo", metavar="REPO", help="such as me/wildlife")
    audience = push.add_mutually_exclusive_group()
    audience.add_argument("--private", action="store_true", default=True, help="refuse a public repository (default)")
    audience.add_argument("--public", action="store_false", dest="private", help="let anyone download the model")
    push.add_argument("--inference-only", action="store_true", help="upload just what predicting needs")

    rename = command("rename", ".edit:rename", "Rename a class, or merge it into another.", _FOLDER)
    rename.add_argument("name", metavar="CLASS")
    rename.add_argument("new_name", metavar="NEW_NAME", help="if the model has this class, the two become one")
    retire = command("retire", ".edit:retire", "Stop answering a class.", _FOLDER)
    retire.add_argument("name", metavar="CLASS")
    undo = command("undo", ".edit:undo", "Take back the last task, or take out any other.", _FOLDER)
    undo.add_argument("--task", metavar="NAME", help="default: the last")

    correct = command("correct", ".edit:correct", "Give images a label at once, with no training.", _FOLDER)
    correct.add_argument("label", metavar="LABEL", help="their right class")
    correct.add_argument("images", metavar="FILE", nargs="+", help="new or learned images, or folders of them")
    _add_reading(correct)
    forget = command("forget", ".edit:forget", "Take learned images out of the classifier.", _FOLDER)
    forget.add_argument("images", metavar="FILE_OR_FOLDER", nargs="+")
    _add_reading(forget)

    explain = command("explain", ".export:explain", "Draw where in an image a class is seen, by Grad-CAM.")
    explain.add_argument("image", metavar="IMAGE")
    explain.add_argument("--label", metavar="CLASS", help="default: the model's answer")
    explain.add_argument("--output", metavar="FILE.png", help="default: the image's name, with -explained.png")

    export = command("export", ".export:export", "Write a model as one ONNX file, or as a folder that only predicts.")
    export.add_argument("file", metavar="FILE.onnx", help="or a folder, with --inference-only")
    export.add_argument("--preprocess", action=BooleanOptionalAction, help="the file takes uint8 images (the default)")
    export.add_argument("--int8", action="store_true", help="the ONNX file computes in 8 bits, which is faster")
    export.add_argument("--inference-only", action="store_true", help="write a folder with just what predicting needs")

    editing = (rename, retire, undo, correct, forget)
    for loading in (predict, evaluate, calibrate, survey, compare, combine, *editing, explain, export):
        loading.add_argument("--base", help="the base's folder, if it has moved")

    benchmark = command("benchmark", ".benchmark:benchmark", "Compare methods, and write a report.", None)
    benchmark.add_argument("recipe", metavar="RECIPE.toml")
    benchmark.add_argument("--output", metavar="DIR", help="for the results, and to resume (default: results/RECIPE)")
    benchmark.add_argument("--data", action="append", help="a Hub name or folder, once for each of the recipe's")
    benchmark.add_argument("--base", help="in place of the recipe's, for every method")
    benchmark.add_argument("--image-size", type=int, metavar="N", help="likewise")
    benchmark.add_argument("--epochs", type=int, metavar="N", help="likewise")
    benchmark.add_argument("--seeds", type=int, metavar="N", nargs="+", help="likewise")
    benchmark.add_argument("--skip-unreadable", action="store_true", help="warn of unreadable images and go on")

    command("demo", ".demo:demo", "Learn handwritten digits in five tasks, save, reload and predict.", None)
    return parser


def _add_data(parser: ArgumentParser, split: str, kinds: str = _DATA) -> None:
    parser.add_argument("data", metavar="DATA", help=kinds)
    _add_columns(parser, split)
    parser.add_argument("--label-column", metavar="NAME", help="if unusual; of a folder, folder1 or folder2")
    _add_reading(parser)


def _add_columns(parser: ArgumentParser, split: str) -> None:
    parser.add_argument("--split", help=f"which split to read (default: {split})")
    parser.add_argument("--image-column", metavar="NAME", help="where its name is unusual")
    parser.add_argument("--image-folder", metavar="DIR", help="where a list's paths start (default: beside the list)")


def _add_reading(parser: ArgumentParser) -> None:
    parser.add_argument("--skip-unreadable", action="store_true", help="warn of unreadable images and go on")
    _add_hardware(parser)


def _add_hardware(parser: ArgumentParser) -> None:
    parser.add_argument("--device", help="such as cpu, cuda or cuda:1 (default: the GPU, if there is one)")
    parser.add_argument("--workers", type=int, metavar="N", help="threads that decode images (default: one a core)")
