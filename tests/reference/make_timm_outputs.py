"""Record timm's outputs. With PyTorch and timm: `python -m tests.reference.make_timm_outputs`."""

import json
from pathlib import Path

import numpy as np

from tests.reference import seeded


def source(configuration):
    """Where timm itself gets the weights. The tests hold every registry entry to this."""
    return {key: configuration.get(key) for key in ("hf_hub_id", "hf_hub_filename", "license")}


def record(timm_name):
    import timm
    import torch

    model = timm.create_model(timm_name).eval().double()
    shapes = {name: list(value.shape) for name, value in model.state_dict().items()}
    model.load_state_dict(
        {name: torch.tensor(seeded.tensor(name, s)) for name, s in shapes.items()}
    )
    mean, std = (torch.tensor(model.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    with torch.no_grad():
        maps = model.forward_features(
            (torch.tensor(seeded.images())[:, None].double() / 255 - mean) / std
        )
    maps = maps.permute(0, 2, 3, 1).numpy()
    # Otherwise a mistake in an early layer would not show.
    assert np.linalg.norm(maps[0] - maps[1]) > 0.05 * np.linalg.norm(maps[0]), timm_name
    # VGG's classifier is most of its file, and only its names matter here.
    shapes = {name: [1] if name.startswith("pre_logits") else s for name, s in shapes.items()}
    return {
        "tensors": json.dumps(shapes).encode(),
        "source": json.dumps(source(model.pretrained_cfg)).encode(),
        "shape": maps.shape,
        "values": np.float32(seeded.sample(maps)),
    }


if __name__ == "__main__":
    arrays = {
        f"{name}.{key}": value
        for name, timm_name in seeded.TIMM_NAMES.items()
        for key, value in record(timm_name).items()
    }
    np.savez_compressed(Path(__file__).with_name("timm_outputs.npz"), **arrays)
