"""The processes that share a run."""

import sys
from typing import NamedTuple, TypeVar

Value = TypeVar("Value")


def is_main_process() -> bool:
    dist = sys.modules.get("torch.distributed")  # an exported model predicts without torch
    return not (dist and dist.is_available() and dist.is_initialized()) or dist.get_rank() == 0


class Processes(NamedTuple):
    """This process's place among those that make a call together. The default works alone."""

    rank: int = 0
    size: int = 1

    def shard(self, count: int) -> range:
        """This process's part of `count` items. The parts follow each other, differ by one at most and may be empty."""
        return range(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def check_agree(self, value: object) -> None:
        if any(other != value for other in self.gather(value)):
            raise ValueError("The processes differ in their model, data or settings. Give every machine the same.")

    def gather(self, value: Value) -> list[Value]:
        """Every process's value, in rank order."""
        values = [value] * self.size
        if self.size > 1:
            from torch.distributed import all_gather_object

            all_gather_object(values, value)
        return values
