import jax
import numpy as np
import pytest
from scipy.ndimage import correlate
from scipy.special import expit

import jaxcovid
from jaxcovid.heads import ConvLSTM, SqueezeExcite
from jaxcovid.models.ensemble import build_ensemble
from jaxcovid.tasks import SingleLabel
from tests.helpers import relative_error


def random_variables(module, x):
    rng, shapes = np.random.default_rng(0), jax.eval_shape(module.init, jax.random.key(0), x)
    return jax.tree.map(lambda leaf: rng.normal(0, 0.4, leaf.shape), shapes)


def convolve(x, kernel):
    """Same padding, with the larger part at the end, on [height, width, channels]."""
    origin = len(kernel) % 2 - 1
    return np.stack(
        [
            sum(
                correlate(x[..., c], kernel[:, :, c, f], mode="constant", origin=origin)
                for c in range(x.shape[-1])
            )
            for f in range(kernel.shape[-1])
        ],
        axis=-1,
    )


def papers_equations(sequence, params, size):
    w_xi, w_xc, w_xo, w_xf = np.split(params[f"input_kernel_{size}"], 4, axis=-1)
    w_hi, w_hc, w_ho, w_hf = np.split(params[f"hidden_kernel_{size}"], 4, axis=-1)
    d_i, d_c, d_o, d_f = np.split(params[f"bias_{size}"], 4)
    w_ci, w_co, w_cf = params.get(f"peepholes_{size}", np.zeros(3))
    h = c = np.zeros((*sequence.shape[1:3], len(d_i)))
    for x in sequence:
        i = expit(convolve(x, w_xi) + convolve(h, w_hi) + w_ci * c + d_i)
        f = expit(convolve(x, w_xf) + convolve(h, w_hf) + w_cf * c + d_f)
        o = expit(convolve(x, w_xo) + convolve(h, w_ho) + w_co * c + d_o)
        c = f * c + i * np.tanh(convolve(x, w_xc) + convolve(h, w_hc) + d_c)
        h = o * np.tanh(c)
        yield h


@pytest.mark.parametrize(
    ("steps", "sizes", "peepholes"), [(1, (1,), False), (4, (3,), True), (3, (1, 2, 5), True)]
)
def test_convlstm_follows_the_paper(steps, sizes, peepholes):
    x = np.random.default_rng(1).normal(size=(2, steps, 6, 5, 3))
    layer = ConvLSTM(4, sizes, peepholes, return_sequence=True)
    variables = random_variables(layer, x)
    expected = np.mean(
        [[list(papers_equations(one, variables["params"], size)) for one in x] for size in sizes],
        axis=0,
    )
    assert relative_error(jax.jit(layer.apply)(variables, x), expected) < 1e-5
    last = jax.jit(layer.clone(return_sequence=False).apply)(variables, x)
    assert relative_error(last, expected[:, -1]) < 1e-5


def test_one_step_needs_no_recurrent_weights():
    x = np.random.default_rng(1).normal(size=(2, 1, 3, 3, 5))
    layer = ConvLSTM(4, recurrent=False)
    params = random_variables(layer, x)["params"]
    i, candidate, o = np.split(x[:, 0] @ params["input_kernel_1"][0, 0] + params["bias_1"], 3, -1)
    expected = expit(o) * np.tanh(expit(i) * np.tanh(candidate))
    assert relative_error(layer.apply({"params": params}, x), expected) < 1e-5
    with pytest.raises(ValueError, match="expected"):
        layer.apply({"params": params}, x.repeat(2, 1))


def test_squeeze_and_excitation():
    x = np.random.default_rng(1).normal(size=(2, 3, 3, 32))
    variables = random_variables(SqueezeExcite(), x)
    down, up = (variables["params"][name] for name in ("squeeze", "excite"))
    assert down["dense_kernel"].shape == (32, 2)
    hidden = np.maximum(x.mean((1, 2)) @ down["dense_kernel"] + down["bias"], 0)
    gate = expit(hidden @ up["dense_kernel"] + up["bias"])
    assert relative_error(SqueezeExcite().apply(variables, x), x * gate[:, None, None]) < 1e-5


def test_the_papers_head_has_its_122_million_parameters():
    network = (
        build_ensemble(jaxcovid.load_recipe("covidconvlstm"), SingleLabel(tuple("abc")))
        .members["vgg19"]
        .network
    )
    shapes = jax.eval_shape(
        network.init, jax.random.key(0), (np.zeros((1, 7, 7, 512), np.float32),)
    )
    never_used = 512 * 512 * (1 + 4) + 512  # the forget gate and the recurrence
    assert round((sum(p.size for p in jax.tree.leaves(shapes["params"])) + never_used) / 1e6) == 122
