"""The `model/` folder: JSON and safetensors that load with no network and run no code."""

import dataclasses
import shutil
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from jaxcovid import __version__, storage
from jaxcovid.backbones import Variables
from jaxcovid.data.images import READER_VERSION
from jaxcovid.errors import InputError
from jaxcovid.models.ensemble import build_ensemble
from jaxcovid.pipeline.fusing import Fuser, require_rules
from jaxcovid.pipeline.model import Model
from jaxcovid.pipeline.plugins import run_plugins
from jaxcovid.pipeline.recipes import check_recipe

FORMAT = 1
DESCRIPTION = "model.json"
NOTICE = (
    "For research only. This model is not a medical device, and must not be used for diagnosis."
)


def load(model: str | Path, *, plugins: Iterable[str | Path] = ()) -> Model:
    """Open a run folder or its `model/`.

    Args:
        plugins: Python files that define the model's own backbones, heads or rules. A model never
            runs code unless it is named here.
    """
    folder = Path(model).expanduser()
    folder = folder if (folder / DESCRIPTION).is_file() else folder / "model"
    if not (folder / DESCRIPTION).is_file():
        raise InputError(f"{model} is not a model. Name a finished run folder, or its model/.")
    run_plugins(plugins)
    try:
        return _read(folder)
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, OSError) as error:
        raise InputError(f"The model in {folder} is damaged ({error}). Copy it again.") from error


def save(model: Model, folder: Path) -> None:
    recipe = model.recipe.table()
    # A model travels, so it names no path of the machine that trained it.
    recipe["plugins"] = [Path(path).name for path in recipe["plugins"]]
    for member in recipe["members"].values():
        member["weights"] = member["weights"] and storage.digest(member["weights"])
    description = {
        "format": FORMAT,
        "notice": NOTICE,
        "made_with": f"jaxcovid {__version__}",
        "classes": model.classes,
        "preprocessing": {
            "reader": READER_VERSION,
            "size": model.ensemble.size,
            "enhance": recipe["data"]["enhance"],
        },
        "fusion": dataclasses.asdict(model.fuser),
        "record": model.record,
        "recipe": recipe,
    }
    with storage.replacing(folder) as draft:
        storage.write_json(draft / DESCRIPTION, description)
        for kind, by_name in model.variables.items():
            for name, variables in by_name.items():
                write_variables(draft / kind / f"{name}.safetensors", variables)
        write_variables(draft / "seen.safetensors", {"fingerprints": model.seen})
        for plugin in map(Path, model.recipe.plugins):
            (draft / "plugins").mkdir(exist_ok=True)
            shutil.copyfile(plugin, draft / "plugins" / plugin.name)


def write_variables(path: Path, variables: Variables) -> None:
    tensors = {
        name: np.asarray(v, order="C") for name, v in flatten_dict(variables, sep="/").items()
    }
    with storage.replacing(path) as draft:
        draft.touch()
        mode = draft.stat().st_mode  # safetensors would leave it readable by its owner alone
        try:
            save_file(tensors, draft, {"notice": NOTICE})
        except SafetensorError as error:
            raise InputError(f"Cannot write {path}: {error}") from error
        draft.chmod(mode)


def read_variables(path: Path) -> Variables:
    try:
        return unflatten_dict(load_file(path), "/")
    except SafetensorError as error:
        raise InputError(f"{path} is damaged: {error}") from error


def _read(folder: Path) -> Model:
    description = storage.read_json(folder / DESCRIPTION)
    if description["format"] > FORMAT:
        raise InputError(
            f"{folder} has format {description['format']}, and this version reads up to {FORMAT}. "
            "Upgrade jaxcovid."
        )
    recipe, classes = check_recipe(description["recipe"]), description["classes"]
    try:
        require_rules(recipe.rules)
        ensemble = build_ensemble(recipe, len(classes))
    except InputError as error:
        flags = " ".join(f"--plugin {folder / 'plugins' / name}" for name in recipe.plugins)
        remedy = f"\nThis model needs its own code. If you trust it, add: {flags}" if flags else ""
        raise InputError(f"{error}{remedy}") from error
    variables = {
        kind: {name: read_variables(folder / kind / f"{name}.safetensors") for name in names}
        for kind, names in (("trunks", ensemble.trunks), ("members", ensemble.members))
    }
    seen = read_variables(folder / "seen.safetensors")["fingerprints"]
    fuser = Fuser(**description["fusion"])
    return Model(recipe, classes, ensemble, variables, fuser, seen, description["record"])
