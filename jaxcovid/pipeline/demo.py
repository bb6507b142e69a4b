"""The main job on drawn phantoms, which needs no data and only two small downloads."""

from pathlib import Path

from jaxcovid.data import phantoms
from jaxcovid.pipeline.results import Metrics
from jaxcovid.pipeline.train import train
from jaxcovid.runtime import user_cache
from jaxcovid.runtime.progress import log

PER_CLASS = 300


def demo(out: str | Path = "runs/demo", *, overwrite: bool = False) -> Metrics:
    """Train the `demo` recipe on synthetic images. Its accuracy says nothing of real radiographs."""
    log.info("Drawing %d synthetic chest phantoms. They are not radiographs.", 3 * PER_CLASS)
    folder = phantoms.write_phantoms(user_cache.private_folder("phantoms"), PER_CLASS)
    return train(folder, out, "demo", overwrite=overwrite)
