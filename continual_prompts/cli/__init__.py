"""The `continual-prompts` command."""

import io
import logging
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

from .arguments import build_parser
from .output import complain

SHARED_COMMANDS = ("learn", "evaluate", "benchmark")


def main(arguments: Sequence[str] | None = None) -> int:
    options = build_parser().parse_args(arguments)  # before any slow import
    _quieten_libraries()
    if getattr(options, "workers", None) is not None:
        os.environ["CONTINUAL_PROMPTS_WORKERS"] = str(options.workers)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    module, function = options.run.split(":")
    try:
        if os.environ.get("WORLD_SIZE", "1") != "1" and function not in SHARED_COMMANDS:
            raise ValueError(
                f"Only {', '.join(SHARED_COMMANDS)} run in several processes. Start this command by itself."
            )
        return getattr(import_module(module, __name__), function)(options) or 0
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (ValueError, OSError, FloatingPointError, ImportError) as error:
        complain(error)
        return 1
    except KeyboardInterrupt:
        complain("Interrupted.")
        return 130


def _quieten_libraries() -> None:
    for name in ("TRANSFORMERS_VERBOSITY", "HF_HUB_VERBOSITY", "DATASETS_VERBOSITY"):
        os.environ.setdefault(name, "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    warnings.filterwarnings("ignore", module="PIL")  # we report the images that matter ourselves
    if os.environ.get("RANK", "0") != "0":
        logging.getLogger("continual_prompts").setLevel(logging.ERROR)
