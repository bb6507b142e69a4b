"""The head that a recipe's `[head]` table describes, and the registry of other kinds."""

from collections.abc import Callable

import flax.linen as nn
import jax

from jaxcovid import ops, settings
from jaxcovid.errors import InputError
from jaxcovid.heads.convlstm import ConvLSTM
from jaxcovid.heads.layers import BatchNorm, Dense, Dropout
from jaxcovid.heads.squeeze_excite import SqueezeExcite

STANDARD = "standard"
HEADS: dict[str, Callable[..., nn.Module]] = {}


class StandardHead(nn.Module):
    """Feature maps to one vector an image. Each step is there if the settings ask for it.

    Standardise; ConvLSTM, batch norm and ReLU; squeeze-and-excitation; read out; dropout;
    dense layers with ReLU.
    """

    spec: settings.Head
    policy: ops.Policy = ops.FLOAT32

    @nn.compact
    def __call__(self, x: jax.Array, batch: ops.BatchContext | None = None) -> jax.Array:
        spec, policy = self.spec, self.policy.for_heads
        if spec.standardise:
            x = BatchNorm(affine=False, name="standardise")(x, batch)
        if spec.convlstm:
            x = nn.relu(BatchNorm(name="norm")(self._convlstm(x, batch), batch))
        if spec.se_ratio:
            x = SqueezeExcite(spec.se_ratio, policy, name="se")(x)
        x = Dropout(spec.dropout, name="dropout")(self._read_out(x), batch)
        for number, width in enumerate(spec.dense, 1):
            x = nn.relu(Dense(width, policy, name=f"dense{number}")(x))
        return x

    @nn.nowrap
    def _convlstm(self, x: jax.Array, batch: ops.BatchContext | None) -> jax.Array:
        spec = self.spec
        if x.shape[-1] % spec.steps:
            raise InputError(
                f"head.steps = {spec.steps} does not divide the {x.shape[-1]} channels of its input."
            )
        sequence = x.reshape(*x.shape[:-1], spec.steps, -1).transpose(0, 3, 1, 2, 4)
        return ConvLSTM(
            spec.convlstm,
            tuple(dict.fromkeys(spec.kernel_sizes)),
            spec.peepholes,
            recurrent=spec.steps > 1,
            # Each of its weights meets every cell of a batch, which repays rounding them.
            policy=self.policy.for_heads if batch is None else self.policy,
            name="convlstm",
        )(sequence)

    @nn.nowrap
    def _read_out(self, x: jax.Array) -> jax.Array:
        if self.spec.readout == "average":
            return x.mean((1, 2))
        if self.spec.readout == "lstm":
            # The rows of the map, top to bottom. On 1 x 1 maps a ConvLSTM is a plain LSTM.
            rows = x.reshape(*x.shape[:2], 1, 1, -1)
            x = ConvLSTM(self.spec.lstm, policy=self.policy.for_heads, name="lstm")(rows)
        return x.reshape(len(x), -1)


def register_head(kind: str, build: Callable[..., nn.Module]) -> None:
    """Make a head known to recipes as `head.kind`.

    `build(**head.options)` gives a module that maps `(maps, batch)` to `[batch, features]`.
    `batch` is an `ops.BatchContext` in training and None otherwise. The class layer is added after it.
    """
    if kind == STANDARD:
        raise ValueError(f"{kind!r} is the built-in head: choose another name")
    HEADS[kind] = build


def build_head(spec: settings.Head, policy: ops.Policy) -> nn.Module:
    if spec.kind == STANDARD:
        return StandardHead(spec, policy)
    if spec.kind not in HEADS:
        kinds = ", ".join([STANDARD, *HEADS])
        raise InputError(
            f"There is no head {spec.kind!r}. Choose from: {kinds}; or add its plugin."
        )
    return HEADS[spec.kind](**spec.options)
