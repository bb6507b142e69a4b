"""jaxcovid from files: decoding, whole commands, and growth with the number of images."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from benchmarks.workers.protocol import once, timed
from jaxcovid.data import duplicates as search
from jaxcovid.data import phantoms, pixels, read_image
from jaxcovid.runtime import storage, threads, user_cache

SCRATCH = Path(os.environ["JAXCOVID_CACHE"])
PAPER_EPOCHS = 3


def decoding(case):
    paths = list(
        map(str, write_images(SCRATCH / case["case"], case["count"], case["side"], case["suffix"]))
    )

    def into_cache():
        user_cache.clear()
        pixels.PixelCache(224).scan(paths)

    def pillow(resample):
        return lambda: [
            np.asarray(Image.open(p).convert("L").resize((224, 224), resample)) for p in paths
        ]

    ways = {
        "reader": lambda: list(pixels.for_each_file(read_image, paths)),
        "cache": into_cache,
        "bicubic": pillow(Image.Resampling.BICUBIC),
        "bilinear": pillow(Image.Resampling.BILINEAR),
    }
    return timed(ways[case["by"]], len(paths))


def command(case):
    """Cases share one cache, in order, and `predict` uses the model of the one before."""
    if count := case.get("predict"):
        if case["case"].endswith("first"):
            storage.remove(SCRATCH / "programs")
        return process("predict", SCRATCH / "run", *_files(case)[:count])
    changed = (key for key in ("pretrained", "precision") if key in case)
    sets = (f"--set=train.{key}={json.dumps(case[key])}" for key in changed)
    return process("train", case["data"], "--out", SCRATCH / "run", "--overwrite", "--json", *sets)


def study(case):
    options = [f"--{key}={case[key]}" for key in ("folds", "seeds")]
    options += [f"--set=train.pretrained={json.dumps(case['pretrained'])}", *case.get("more", ())]
    return process(
        "study", case["data"], "--out", case.get("out", SCRATCH / "study"), "--json", *options
    )


def papers_job(case):
    """A whole run of three epochs, and each member's last epoch again for the rest."""
    import jaxcovid
    from jaxcovid.training.history import History

    ends, end_epoch = [], History.end_epoch
    History.end_epoch = lambda *arguments: (ends.append(time.perf_counter()), end_epoch(*arguments))
    overrides = {"train.epochs": PAPER_EPOCHS, "train.pretrained": False}
    start = time.perf_counter()
    jaxcovid.train(case["data"], SCRATCH / "run", "covidconvlstm", overrides=overrides)
    whole = time.perf_counter() - start
    epoch = np.diff(np.reshape(ends, (-1, PAPER_EPOCHS)))[:, -1].sum()
    return {
        "seconds": [whole + (case["epochs"] - PAPER_EPOCHS) * epoch],
        "notes": {"three epochs s": round(whole), "one more s": round(epoch, 1)},
    }


def system(case):
    """One published system. Its run stays, with the report and each member's epochs."""
    import jaxcovid
    from jaxcovid.report.sheets import estimate

    def train():
        overrides = case["changes"] | {"train.pretrained": case["pretrained"]}
        metrics = jaxcovid.train(case["data"], case["out"], case["case"], overrides=overrides)
        members = {name: f"{own['accuracy']:.1%}" for name, own in metrics.members.items()}
        border = f"{metrics.shortcuts['border']:.1%}"
        return {
            "accuracy": estimate(metrics),
            "images": metrics.images,
            "border": border,
            **members,
        }

    return once(train)


def scale(case):
    """One short member, so that reading, caching, splitting and reporting are what is timed."""
    write_images(SCRATCH / "data", case["count"], 256, "jpg")
    member = 'members={one={backbone="mobilenet_v2", stage="blocks.0"}}'
    settings = (f"--set={s}" for s in (member, "train.epochs=2", "train.pretrained=false"))
    return process("train", SCRATCH / "data", "--out", SCRATCH / "run", *settings)


def duplicates(case):
    """Noise, all different, so that the time is that of the search alone."""
    rng, made = np.random.default_rng(0), []
    for start in range(0, case["count"], 1000):
        noise = rng.integers(0, 256, (min(1000, case["count"] - start), 32, 32), np.uint8)
        made.append((search.signatures(noise), noise))
    signatures, images = map(np.concatenate, zip(*made, strict=True))
    return once(
        lambda: {"groups": len(set(search.find_groups(signatures, images, images.__getitem__)))}
    )


def crops(case):
    """Crops of a collection's own images: how many are found, and whether patients are joined."""
    from jaxcovid import settings
    from jaxcovid.data.loading import load_dataset

    dataset, rng = load_dataset(case["data"], settings.Data()), np.random.default_rng(1)
    copies = []
    for number, row in enumerate(rng.permutation(len(dataset))[: case["count"]]):
        image = Image.open(dataset.examples[row].path).convert("L")
        cuts = rng.choice([0, 0.1], 4) if case["extreme"] else rng.uniform(0, 0.1, 4)
        box = np.abs(cuts - [0, 0, 1, 1]) * (image.size * 2)
        image = image.resize((299, 299), box=tuple(box))
        copies.append(SCRATCH / case["case"] / dataset.examples[row].label / f"{number}.jpg")
        copies[-1].parent.mkdir(parents=True, exist_ok=True)
        (ImageOps.mirror(image) if number % 2 else image).save(copies[-1], quality=75)
    found = load_dataset(SCRATCH / case["case"], settings.Data()).copies_of(
        dataset.facts["signature"]
    )
    joined = sum(len({e.patient for e in own} - {""}) > 1 for own in dataset.copy_sets())
    notes = {"found": round(float(found.mean()), 3), "groups of several patients": joined}
    return once(lambda: notes | {"groups": len(set(dataset.find_copies()))})


def process(*arguments):
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", "jaxcovid", *map(str, arguments)], stdout=output
        )
        _, status, usage = os.wait4(process.pid, 0)
        result = {"seconds": [time.perf_counter() - start], "peak_mb": usage.ru_maxrss / 1024}
        assert status == 0
        output.seek(0)
        printed = json.load(output) if "--json" in arguments else {}
    headline = printed.get("chosen", printed)
    notes = {"accuracy": round(headline["accuracy"], 4)} if headline else {}
    return result | {"notes": notes}


def _files(case):
    return [
        path for path in sorted(Path(case["data"]).rglob("*")) if path.suffix in (".jpg", ".png")
    ]


def write_images(folder, count, side, suffix):
    """Distinct images at little cost: a few phantoms, each under its own blotches."""
    bases = [Image.fromarray(phantoms.draw_phantom(kind, 0, side)) for kind in phantoms.CLASSES]

    def write(number):
        noise = Image.fromarray(np.random.default_rng(number).integers(0, 256, (40, 40), np.uint8))
        path = folder / ("COVID", "Normal", "Viral Pneumonia")[number % 3] / f"{number}.{suffix}"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.blend(
            bases[number % 3], noise.resize((side, side), Image.Resampling.NEAREST), 0.3
        ).save(path)
        return path

    return list(threads.map_ahead(write, range(count), threads.core_count()))
