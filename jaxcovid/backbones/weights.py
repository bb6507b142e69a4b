"""One strict loader for timm's safetensors files, and seeded random weights."""

import functools
import zlib
from collections.abc import Mapping
from pathlib import Path

import jax
import numpy as np
from safetensors import SafetensorError, safe_open

from jaxcovid import ops
from jaxcovid.backbones.base import Backbone, Variables
from jaxcovid.backbones.layers import initial_value
from jaxcovid.backbones.registry import lookup
from jaxcovid.errors import InputError

WEIGHTS_FILE = "model.safetensors"


def load(
    name: str,
    pretrained: bool = True,
    *,
    weights: str | Path | None = None,
    stage: str | None = None,
    seed: int = 0,
) -> tuple[Backbone, Variables]:
    """A backbone in float32, and its variables.

    Args:
        name: A key of `REGISTRY`.
        pretrained: Read ImageNet weights. False draws random ones from `seed`.
        weights: A safetensors file of timm's to read, in place of the one on the hub.
        stage: Cut the network after this stage; see `Backbone.stages`.

    Example:
        >>> module, variables = load("mobilenet_v2", pretrained=False, stage="blocks.2")
        >>> module.apply(variables, np.zeros((1, 64, 64), np.uint8)).shape
        (1, 8, 8, 32)
    """
    module = lookup(name).module.clone(until=stage)
    shapes = variable_shapes(module)
    if not pretrained:
        return module, _random(shapes, seed)
    return module, _read(locate_weights(name, weights), module, shapes)


def locate_weights(name: str, weights: str | Path | None = None) -> Path:
    """The local file, or else the hub's, which is downloaded on first use."""
    if weights is not None:
        path = Path(weights).expanduser()
        if not path.is_file():
            raise InputError(f"The weights file for {name}, {path}, does not exist.")
        return path
    if not lookup(name).timm_name:
        raise InputError(f"{name} has no published weights. Give a file, or use pretrained=False.")
    if not lookup(name).on_hub:
        raise InputError(
            f"The weights of {name} are not on the hub. Save timm's {lookup(name).timm_name} as "
            "safetensors, and name the file with --set members.NAME.weights=FILE."
        )
    import huggingface_hub

    repository = f"timm/{lookup(name).timm_name}"
    cached = huggingface_hub.try_to_load_from_cache(repository, WEIGHTS_FILE)
    if isinstance(cached, str):
        return Path(cached)
    try:
        return Path(huggingface_hub.hf_hub_download(repository, WEIGHTS_FILE))
    except Exception as error:  # the hub's client raises its transport's errors as well as its own
        raise InputError(
            f"The pretrained weights of {name} could not be downloaded ({type(error).__name__}). "
            f"Check the connection, or fetch {WEIGHTS_FILE} from "
            f"https://huggingface.co/{repository} elsewhere and name it with "
            "--set members.NAME.weights=FILE. To start from random weights on purpose, "
            "use --set train.pretrained=false."
        ) from error


def variable_shapes(module: Backbone) -> Variables:
    """The variables of a network that starts from images, as shapes."""
    last = module.stages()[module.depth(module.until) - 1 if module.until else -1]
    return _traced_shapes(module.clone(policy=ops.STOCK, until=last))


@functools.lru_cache(maxsize=32)
def _traced_shapes(module: Backbone) -> Variables:
    images = jax.ShapeDtypeStruct((1, module.min_size, module.min_size), np.uint8)
    return dict(jax.eval_shape(module.init, jax.eval_shape(jax.random.key, 0), images))


def variables_of(module: Backbone, variables: Variables) -> Variables:
    """Those of a longer network's variables that a shorter one uses."""
    shapes = variable_shapes(module)
    return {
        group: {name: variables[group][name] for name in names} for group, names in shapes.items()
    }


def _random(shapes: Variables, seed: int) -> Variables:
    def draw(name: str, shape: tuple[int, ...]) -> np.ndarray:
        # Seeded by name, so that a cut network has the weights of the whole one.
        rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
        return initial_value(name, shape, lambda shape: rng.standard_normal(shape, np.float32))

    return {
        collection: {name: draw(name, leaf.shape) for name, leaf in leaves.items()}
        for collection, leaves in shapes.items()
    }


def _read(path: Path, module: Backbone, shapes: Variables) -> Variables:
    expected = {
        name: tuple(leaf.shape[axis] for axis in (3, 2, 0, 1)) if leaf.ndim == 4 else leaf.shape
        for leaves in variable_shapes(module.clone(until=None)).values()
        for name, leaf in leaves.items()
    }
    try:
        with safe_open(path, framework="numpy") as file:
            found = {
                name: tuple(file.get_slice(name).get_shape())
                for name in file.keys()  # noqa: SIM118 - not a dict
                if not name.startswith(module.classifier) and "num_batches_tracked" not in name
            }
            _check_match(path, expected, found)
            variables = {
                collection: {name: _channels_last(file.get_tensor(name)) for name in leaves}
                for collection, leaves in shapes.items()
            }
    except SafetensorError as error:
        raise InputError(f"{path} is not a whole safetensors file: {error}") from error
    refuse_erased(path, variables["params"])
    return variables


def refuse_erased(path: Path, tensors: Mapping[str, np.ndarray]) -> None:
    """For a file with no digest: a copy that was cut short, at its full size, leaves zeros."""
    for name, tensor in tensors.items():
        if tensor.ndim > 1 and "peepholes" not in name and tensor.size and not tensor.any():
            raise InputError(f"{path} is damaged: {name} is all zeros. Fetch or copy it again.")


def _check_match(
    path: Path, expected: dict[str, tuple[int, ...]], found: dict[str, tuple[int, ...]]
) -> None:
    faults = {
        "missing": [name for name in expected if name not in found],
        "unexpected": [name for name in found if name not in expected],
        "of the wrong shape": [
            name for name in found if expected.get(name, found[name]) != found[name]
        ],
    }
    if listed := [f"{len(names)} {fault} ({names[0]})" for fault, names in faults.items() if names]:
        raise InputError(
            f"{path} does not hold this backbone's weights. Its tensors: {'; '.join(listed)}. "
            "Use the model.safetensors of the same timm architecture."
        )


def _channels_last(tensor: np.ndarray) -> np.ndarray:
    ordered = tensor.transpose(2, 3, 1, 0) if tensor.ndim == 4 else tensor
    return np.ascontiguousarray(ordered, np.float32)
