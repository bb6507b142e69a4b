"""What a model predicts. A task owns its targets, output activation, decisions and metrics."""

from jaxcovid.tasks.single_label import SingleLabel

Task = SingleLabel

__all__ = ["SingleLabel", "Task"]
