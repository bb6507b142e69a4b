"""The main job: files to a trained, fused and evaluated model."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from jaxcovid import ops, settings, storage
from jaxcovid.data import manifest
from jaxcovid.data.dataset import Dataset
from jaxcovid.data.manifest import TEST, TRAIN, VALIDATION
from jaxcovid.evaluation.shortcuts import shortcut_baselines
from jaxcovid.models.ensemble import build_ensemble
from jaxcovid.pipeline import loading, model_files, protocols, recipes, results, run_folder
from jaxcovid.pipeline.features import weights_digest
from jaxcovid.pipeline.fusing import require_rules
from jaxcovid.pipeline.members import Workshop
from jaxcovid.pipeline.model import Model
from jaxcovid.pipeline.plugins import run_plugins
from jaxcovid.pipeline.starting_weights import load_backbones
from jaxcovid.progress import log
from jaxcovid.training import hosts

# What a model remembers of its own test split.
RECORDED = ("accuracy", "balanced_accuracy", "auroc")


def train(
    data: loading.Data,
    out: str | Path,
    recipe: recipes.RecipeSource = recipes.DEFAULT,
    *,
    overrides: recipes.Overrides = (),
    classes: Mapping[str, str] | None = None,
    overwrite: bool = False,
) -> results.Metrics:
    """Train a recipe, write its run folder, and return its test metrics.

    The same call again resumes an interrupted run.

    Args:
        data: Folders, zips, label files, `tfds:NAME` or `kaggle:OWNER/NAME`; one or a list.
        recipe: A shipped recipe's name, a TOML file, or the result of `load_recipe`.
        overrides: Recipe keys to change, such as `{"train.epochs": 3}`.
        classes: Classes to rename, merge, or (mapped to "") drop.
        overwrite: Replace the run in `out`, once the new one is whole.
    """
    spec = recipes.load_recipe(recipe, overrides, classes)
    run_plugins(spec.plugins)
    require_rules(spec.rules)
    build_ensemble(spec, 2)  # a mistake in the recipe should cost no download and no decoding
    ops.keep_compiled_programs()
    run = run_folder.RunFolder(Path(out).expanduser(), overwrite)
    with run.claimed():
        weights = load_backbones(spec)
        identity = run_folder.identity_of(spec, {n: weights_digest(w) for n, w in weights.items()})
        hosts.on_leader(lambda: run.check(identity))
        dataset, assigned = _prepare_data(data, spec)
        examples = dataset.with_splits(assigned)
        keys = [key.hex() for key in dataset.keys(np.arange(len(dataset)))]
        identity["images"] = storage.digest(keys, [example[1:] for example in examples])

        def describe(folder: Path) -> None:
            storage.write_text(folder / "recipe.toml", recipes.to_toml(spec))
            manifest.write_manifest(folder / "manifest.csv", examples)

        def begin() -> bool:
            beside = run.begin(identity)
            if not run.is_finished:  # else they still describe the model that is there
                with run.results.publishing(adding=True) as draft:
                    describe(draft)
            return beside

        beside = hosts.on_leader(begin)
        shop = Workshop(spec, build_ensemble(spec, len(dataset.classes)), weights, dataset)
        folders = run.work(beside)
        train_rows, test_rows = (np.flatnonzero(assigned == split) for split in (TRAIN, TEST))
        with shop.computing_ahead(folders):
            shortcuts = hosts.on_leader(lambda: shortcut_baselines(dataset, train_rows, test_rows))
            fitted = protocols.fit_split(shop, assigned, folders)
        protocol, unused = protocols.run_protocol(shop, folders)

        def finish() -> results.Metrics:
            with run.results.publishing() as draft:
                describe(draft)
                if protocol:
                    manifest.write_left_out(draft / "protocol_left_out.csv", unused)
                more = {"shortcuts": shortcuts, **protocol}
                metrics = _write_results(draft, shop, assigned, fitted, more)
            if beside:
                run.succeed()
            return metrics

        return results.Metrics(hosts.on_leader(finish))


def _prepare_data(data: loading.Data, recipe: settings.Recipe) -> tuple[Dataset, np.ndarray]:
    dataset = loading.load_dataset(data, recipe.data)
    loading.require_readable(dataset, recipe.data.skip_unreadable, "--skip-unreadable")
    dataset, assigned = loading.split_dataset(dataset, recipe)
    for warning in dataset.warnings:
        log.warning("%s", warning)
    loading.require_trainable(dataset, assigned)
    protocols.require_possible(dataset, recipe)
    counts = ", ".join(f"{(assigned == split).sum():,} {split}" for split in manifest.SPLITS)
    log.info("%s images of %s: %s.", f"{len(dataset):,}", ", ".join(dataset.classes), counts)
    return dataset, assigned


def _write_results(
    folder: Path,
    shop: Workshop,
    assigned: np.ndarray,
    fitted: protocols.Fitted,
    more: dict[str, object],
) -> results.Metrics:
    dataset = shop.dataset
    rows = {split: np.flatnonzero(assigned == split) for split in (VALIDATION, TEST)}
    variables = {
        "trunks": shop.trunk_variables,
        "members": {name: member.variables for name, member in fitted.members.items()},
    }
    seen = dataset.facts["signature"][assigned != TEST]
    model = Model(shop.recipe, dataset.classes, shop.ensemble, variables, fitted.fuser, seen, {})
    scored = results.Scored(model, dataset, rows[TEST], fitted.outcome)
    metrics = scored.metrics()
    metrics |= {
        "data": loading.census(dataset, assigned),
        "pretrained": shop.recipe.train.pretrained,
        "training": {name: member.epochs for name, member in fitted.members.items()},
        **more,
    }
    recorded = ["images", "shortcuts", *RECORDED, *(f"{key}_interval" for key in RECORDED)]
    model.record.update({key: metrics[key] for key in recorded})
    model_files.save(model, folder / "model")
    for split, scores in fitted.scores.items():
        results.write_member_scores(folder / "scores" / split, dataset, rows[split], scores)
    scored.write(folder, metrics)
    return metrics
