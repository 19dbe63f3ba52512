"""Real processes that do not each spend ten seconds on importing torch.

They are forked from one server, which has imported the slow libraries and has done nothing else. So they share its
hash seed and its first random numbers, and settings that are read on import do not reach them.
"""

import multiprocessing
import os
import runpy
import sys
import tempfile
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "accelerate.commands.launch",
        "continual_prompts.api",
        "datasets",
        "peft",
        "transformers.models.auto.modeling_auto",
    ]
)


class Forked:
    """`python -m module arguments...`, started at once in this process's folder and environment."""

    def __init__(self, module, *arguments, variables=None):
        self._streams = tempfile.TemporaryDirectory()
        environment = os.environ | (variables or {})
        self.process = _CONTEXT.Process(target=_run, args=(module, arguments, environment, self._streams.name))
        self.process.start()

    def wait(self):
        """The exit status. What the process wrote is then in `stdout` and `stderr`."""
        self.process.join(timeout=300)
        self.process.terminate()
        self.process.join()
        with self._streams as folder:
            self.stdout = Path(folder, "1").read_text(encoding="utf-8")
            self.stderr = Path(folder, "2").read_text(encoding="utf-8")
        print(self.stderr, file=sys.stderr)  # pytest shows it if the test fails
        return self.process.exitcode


def _run(module, arguments, environment, streams):
    for descriptor in (1, 2):
        with Path(streams, str(descriptor)).open("wb") as file:
            os.dup2(file.fileno(), descriptor)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = [module, *arguments]
    runpy.run_module(module, run_name="__main__", alter_sys=True)
