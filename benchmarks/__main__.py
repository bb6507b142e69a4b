"""Run benchmarks, and write each part's JSON, table and plot.

Results are kept as they arrive, and a second call goes on from where the first stopped.
"""

import argparse
import contextlib
from pathlib import Path

from benchmarks import fusion, h100, interfaces, jobs, networks, presentation, systems
from benchmarks.harness import OutOfTimeError, Session

PARTS = {
    "inference": networks.inference,
    "training": networks.training,
    "layers": networks.layers,
    "h100": h100.counts,
    "fusion": fusion.integrals,
    "selection": jobs.selection,
    "decoding": jobs.decoding,
    "copies": jobs.copies,
    "job": jobs.default_job,
    "study": jobs.study,
    "paper": jobs.papers_job,
    "systems": systems.systems,
    "ablation": systems.ablation,
    "scale": jobs.scale,
    "commands": interfaces.commands,
    "functions": interfaces.functions,
}


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of: {' '.join(PARTS)} (default: all)")
    parser.add_argument("--data", type=Path, help="a folder for each class (default: phantoms)")
    parser.add_argument("--out", type=Path, default=Path("benchmarks/out"))
    parser.add_argument("--backbones", nargs="+", default=list(networks.BACKBONES))
    parser.add_argument("--shapes", nargs="+", default=networks.SHAPES, metavar="BATCHxSIZE")
    parser.add_argument("--contenders", nargs="+", default=list(networks.CONTENDERS))
    parser.add_argument("--cases", default="", help="only those whose names match this pattern")
    parser.add_argument("--precision", choices=("auto", "float32"), default="auto")
    parser.add_argument("--batch-norm", choices=("stored", "batch"), default="stored")
    parser.add_argument("--minutes", type=float, help="stop after this long")
    parser.add_argument("--offline", action="store_true", help="install and download nothing")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no such part: {min(unknown)}")
    session = Session(options)
    with contextlib.suppress(OutOfTimeError):
        for part in options.parts or PARTS:
            with session.part(part, h100.write if part == "h100" else presentation.write):
                PARTS[part](session)


main()
