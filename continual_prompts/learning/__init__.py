"""One task: its plan, the model's mode of learning, and the task's record."""
