"""The convolutional LSTM."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxcovid import ops

State = tuple[jax.Array, jax.Array]


class ConvLSTM(nn.Module):
    """Maps `[batch, time, height, width, channels]` to the last hidden state.

    With `*` a same-padded convolution and a zero first state (Dey et al. 2022, section 4.2):

        i = sigmoid(W_xi * x + W_hi * h + w_ci c + b_i)     f and o likewise
        c' = f c + i tanh(W_xc * x + W_hc * h + b_c)
        h' = o tanh(c')

    Attributes:
        kernel_sizes: Each size runs an LSTM of its own, and their outputs are averaged.
        peepholes: Let the gates see the previous cell state, through one weight per channel.
        return_sequence: Return every hidden state, with the time axis kept.
        recurrent: False leaves out the weights that a sequence of length 1 never uses.

    Example:
        >>> x = jnp.ones((2, 5, 7, 7, 3))
        >>> layer = ConvLSTM(8, kernel_sizes=(1, 3), peepholes=True)
        >>> layer.apply(layer.init(jax.random.key(0), x), x).shape
        (2, 7, 7, 8)
    """

    features: int
    kernel_sizes: tuple[int, ...] = (1,)
    peepholes: bool = False
    return_sequence: bool = False
    recurrent: bool = True
    policy: ops.Policy = ops.FLOAT32

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        if x.ndim != 5 or x.shape[1] < 1 or (x.shape[1] > 1 and not self.recurrent):
            length = "time" if self.recurrent else "1"
            raise ValueError(f"expected [batch, {length}, height, width, channels], not {x.shape}")
        if len(set(self.kernel_sizes)) < len(self.kernel_sizes):
            raise ValueError(f"kernel sizes must differ, not {self.kernel_sizes}")
        outputs = [self._run(x, size) for size in self.kernel_sizes]
        return sum(outputs[1:], outputs[0]) / len(outputs)

    @nn.nowrap
    def _run(self, x: jax.Array, size: int) -> jax.Array:
        # Along the last axis: the input gate, the candidate, the output gate, the forget gate.
        width, gates = self.features, 4 if self.recurrent else 3
        shape = (size, size, x.shape[-1], gates * width)
        kernel = self.param(f"input_kernel_{size}", nn.initializers.glorot_uniform(), shape)
        bias = self.param(f"bias_{size}", lambda _: 1.0 * (jnp.arange(gates * width) >= 3 * width))
        if self.recurrent:
            shape = (size, size, width, 4 * width)
            recurrence = self.param(
                f"hidden_kernel_{size}", nn.initializers.glorot_uniform(), shape
            )
            peep = self.peepholes and self.param(
                f"peepholes_{size}", nn.initializers.zeros, (3, width)
            )
        if x.shape[1] == 1:
            # On the zero state the recurrence, the peepholes and the forget gate all vanish.
            drive = self._conv(x[:, 0], kernel[..., : 3 * width], size) + bias[: 3 * width]
            hidden, _ = _cell(drive, width)
            return hidden[:, None] if self.return_sequence else hidden

        # One convolution of the input and the state together writes the wide gates only once.
        zeros = jnp.zeros((len(x), *x.shape[2:-1], width))
        both = jnp.concatenate([kernel, recurrence], axis=2)
        both = ops.prepare_kernel(both, (*zeros.shape[:-1], both.shape[2]), policy=self.policy)

        def step(state: State, x: jax.Array) -> tuple[State, jax.Array]:
            hidden, cell = state
            drive = self._conv(jnp.concatenate([x, hidden], axis=-1), both, size) + bias
            if not isinstance(peep, bool):
                drive += jnp.tile(cell, 4) * jnp.insert(peep, 1, 0, axis=0).ravel()
            state = jax.checkpoint(_cell, static_argnums=1, prevent_cse=False)(drive, width, cell)
            return state, state[0]

        (last, _), every = jax.lax.scan(step, (zeros, zeros), x.swapaxes(0, 1))
        return every.swapaxes(0, 1) if self.return_sequence else last

    @nn.nowrap
    def _conv(self, x: jax.Array, kernel: jax.Array, size: int) -> jax.Array:
        if size == 1:  # under `vmap`, a convolution would be a grouped one between transposes
            return ops.matmul(x, kernel[0, 0], self.policy).astype(jnp.float32)
        y = ops.conv(x, kernel, padding=(size // 2, size // 2), policy=self.policy)
        # An even kernel gives one row too many. As in Keras, the padding is the larger at the end.
        return y[:, -x.shape[1] :, -x.shape[2] :].astype(jnp.float32)


def _cell(drive: jax.Array, width: int, cell: jax.Array | None = None) -> State:
    """The next hidden and cell state. All gates share one pass: sigmoid(z) = (1 + tanh(z / 2)) / 2."""
    halves = np.where(np.arange(drive.shape[-1]) // width == 1, 1, 0.5).astype(np.float32)
    i, candidate, o, *f = jnp.split(jnp.tanh(drive * halves), len(halves) // width, axis=-1)
    kept = 0 if cell is None else (0.5 + 0.5 * f[0]) * cell
    cell = kept + (0.5 + 0.5 * i) * candidate
    return (0.5 + 0.5 * o) * jnp.tanh(cell), cell
