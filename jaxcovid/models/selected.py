"""A fitted classifier on a selection of other members' features."""

import flax.linen as nn
import jax.numpy as jnp

from jaxcovid import ops
from jaxcovid.models.networks import Arrays, Composite, Output

FITTED = "fitted"
DEGREES = {"quadratic_svm": 2, "cubic_svm": 3}


class Selected(Composite):
    """Its own variables, in the collection `FITTED`, come from `training.selection`."""

    classifier: str

    def features(self, maps: Arrays) -> Arrays:
        return tuple(output.features for output in self.outputs(maps))

    def classify(self, maps: Arrays, batch: ops.BatchContext | None = None) -> Output:
        fitted = self.variables[FITTED]
        x = jnp.hstack(self.features(maps))[:, fitted["columns"]]
        x = (x - fitted["mean"]) / fitted["deviation"]
        products = jnp.matmul(x, fitted["basis"].T, precision="highest")
        if self.classifier == "network":
            hidden = nn.relu(products + fitted["basis_bias"])
        elif self.classifier in DEGREES:  # scikit-learn's, with gamma = 1 / features and coef0 = 1
            hidden = (1 + products / x.shape[1]) ** DEGREES[self.classifier]
        else:
            lengths = jnp.square(x).sum(1)[:, None] + jnp.square(fitted["basis"]).sum(1)
            hidden = jnp.exp((2 * products - lengths) / x.shape[1])
        return Output(
            jnp.matmul(hidden, fitted["weights"], precision="highest") + fitted["bias"], x
        )
