"""The default."""

from jaxcovid.models.networks import Output
from jaxcovid.training.batches import Batch
from jaxcovid.training.objectives.base import LossAndMetrics, Objective


class CrossEntropy(Objective):
    rowwise = True

    def __call__(self, output: Output, batch: Batch) -> LossAndMetrics:
        return batch.mean(batch.task.losses(output.logits, batch.targets)), {}
