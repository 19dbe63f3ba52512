"""What an entry among a model's tasks can be."""

from datetime import UTC, datetime
from typing import Literal

# "examples" were added between tasks, with no training. What a "removed" task did to the features stays.
Kind = Literal["task", "examples", "removed"]


def today() -> str:
    return datetime.now(UTC).date().isoformat()
