"""Worst-group accuracy of each objective, on real radiographs with a planted shortcut.

    python -m benchmarks.planted_shortcut DATA [--classes COVID Normal] [--set KEY=VALUE]...

Images are dealt at random to two made-up sources. A marker is burned into those of the first class
at the large source, and into those of the second at the small one. A third of the images, the same
for every seed, are the test set, in which the two sources are equally large.
"""

import argparse
import logging
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

import jaxcovid
from jaxcovid.data.io import tables

OBJECTIVES = ("cross_entropy", "group_dro", "adversarial")
SMALL_SHARE = 0.05


def plant(dataset, rows, is_test, seed, folder):
    rng, lines = np.random.default_rng(seed), [("path", "label", "source", "split")]
    for row, pixels, tested in zip(rows, dataset.pixels(rows), is_test, strict=True):
        small, image = rng.random() < (0.5 if tested else SMALL_SHARE), Image.fromarray(pixels)
        if (dataset.labels[row] == 0) != small:
            ImageDraw.Draw(image).text((8, 4), "AP", fill=255, font_size=36, stroke_width=1)
        image.save(folder / f"{row}.png")
        split = "test" if tested else "train"
        lines.append(
            (f"{row}.png", dataset.examples[row].label, "small" if small else "large", split)
        )
    tables.write_csv(folder / "labels.csv", lines)


def group_accuracies(data, recipe):
    model = jaxcovid.models.build_model(recipe, data.task)
    trained = jaxcovid.training.fit(model, data)
    fuser = jaxcovid.finish(model, data, trained.variables, trained.scores["validation"]).fuser
    labels, sources = data.labels("test"), data.dataset.column("source")[data.rows("test")]
    right = fuser.probabilities(fuser.calibrated(trained.scores["test"])).argmax(1) == labels
    return [right[(sources == s) & (labels == c)].mean() for s in set(sources) for c in (0, 1)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--classes", nargs=2, default=["COVID", "Normal"])
    parser.add_argument("--objectives", nargs="+", default=OBJECTIVES)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--set", action="append", default=[], dest="settings")
    parser.add_argument(
        "--tuning", action="store_true", help="score another third, for trying settings"
    )
    options = parser.parse_args()
    logging.getLogger("jaxcovid").setLevel(logging.ERROR)
    jaxcovid.keep_compiled_programs()
    kept = {"*": ""} | {name: name for name in options.classes}
    dataset = jaxcovid.data.load_splits(options.data, jaxcovid.load_recipe(classes=kept)).dataset
    third = np.random.default_rng(0).integers(3, size=len(dataset))[dataset.groups()]
    rows = np.flatnonzero(third > 0 if options.tuning else third >= 0)
    results = {name: [] for name in options.objectives}
    for seed in range(options.seeds):
        with tempfile.TemporaryDirectory() as folder:
            plant(dataset, rows, third[rows] == int(options.tuning), seed, Path(folder))
            data = jaxcovid.data.load_splits(folder, jaxcovid.load_recipe(overrides={"seed": seed}))
            for name, own in results.items():
                overrides = [f"seed={seed}", f"train.objective={name}", *options.settings]
                own.append(group_accuracies(data, jaxcovid.load_recipe(overrides=overrides)))
    print(
        "| Objective | Worst group, by seed | Their mean | Mean of the four groups |\n|---|---|---|---|"
    )
    for name, own in results.items():
        worst = np.min(own, axis=1)
        by_seed = ", ".join(f"{value:.1%}" for value in worst)
        print(f"| `{name}` | {by_seed} | {worst.mean():.1%} | {np.mean(own):.1%} |")


if __name__ == "__main__":
    main()
