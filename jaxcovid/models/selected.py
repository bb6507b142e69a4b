"""A fitted classifier on a selection of other members' features."""

import flax.linen as nn
import jax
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

    def classify(self, maps: Arrays, batch: ops.Batch | None = None) -> Output:
        fitted = self.variables[FITTED]
        x = (jnp.hstack(self.features(maps))[:, fitted["columns"]] - fitted["mean"]) / fitted[
            "deviation"
        ]
        if self.classifier == "network":
            hidden = nn.relu(ops.matmul(x, fitted["basis"].T) + fitted["basis_bias"])
        else:
            hidden = svm_kernel(self.classifier, x, fitted["basis"])
        return Output(ops.matmul(hidden, fitted["weights"]) + fitted["bias"], x)


def svm_kernel(classifier: str, x: jax.Array, support: jax.Array) -> jax.Array:
    """scikit-learn's kernels, with `gamma = 1 / features` and `coef0 = 1`."""
    products = ops.matmul(x, support.T) / x.shape[1]
    if classifier in DEGREES:
        return (1 + products) ** DEGREES[classifier]
    return jnp.exp(2 * products - jnp.square(x).mean(1)[:, None] - jnp.square(support).mean(1))
