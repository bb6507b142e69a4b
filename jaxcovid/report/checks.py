"""A result in sentences: its headline, and what a reader must know beside it."""

from jaxcovid.report.sheets import Json, collapses, estimate

# A sentence, and whether it is a cause for doubt.
Check = tuple[bool, str]


def lead(metrics: Json) -> str:
    """The metric to put first. With uneven classes, accuracy mostly measures the largest."""
    return "balanced_accuracy" if metrics["uneven"] else "accuracy"


def headline(metrics: Json) -> str:
    figures = f"Accuracy {estimate(metrics)}"
    if metrics["uneven"]:
        balanced, auroc = (estimate(metrics, key) for key in ("balanced_accuracy", "auroc"))
        figures = f"Balanced accuracy {balanced} and AUROC {auroc}"
    return f"{figures} on {metrics['images']:,} images, fused by {metrics['rule']}"


def checks(metrics: Json) -> list[Check]:
    found = []
    if all(name.startswith("synthetic-") for name in metrics["classes"]):
        found.append(
            (True, "The images are synthetic drawings: this says nothing of real radiographs.")
        )
    found += _against_guessing(metrics)
    if shortcuts := metrics.get("shortcuts"):
        found.append((shortcuts["strength"] != "none", shortcuts["verdict"]))
    if own := metrics.get("own_test"):
        found.append(_against_own_test(metrics, own))
    if failures := _failing_sources(metrics.get("by_source", {})):
        found.append((True, f"It is wrong more often than right on: {'; '.join(failures)}."))
    seen, others = (metrics.get(key, 0) for key in ("seen_in_training", "of_seen_patients"))
    if (seen or others) and metrics["seen_left_out"]:
        parts = [f"{seen:,} images that it was trained on, or copies of them"] * bool(seen)
        parts += [f"{others:,} images of patients that it was trained on"] * bool(others)
        found.append((False, f"Left out: {'; '.join(parts)}."))
    if "protocol" in metrics:
        found += _protocol(metrics)
    if metrics.get("pretrained") is False:
        found.append((True, "The backbones started from random weights."))
    test, rule = metrics["tests"][0], metrics["rule"]
    found.append((test["gained"] <= test["lost"], metrics["fusion_verdict"]))
    return found + [(False, line) for line in collapses({rule: metrics["rules"][rule]})]


def _against_guessing(metrics: Json) -> list[Check]:
    guess, found = metrics["guess"], []
    if metrics["beats_guessing"] is False:
        balanced, auroc = (estimate(metrics, key) for key in ("balanced_accuracy", "auroc"))
        ranks = (metrics["auroc_interval"] or [0])[0] > 0.5
        text = (
            f"As far as these images show, the model {'ranks them, but picks a class' if ranks else 'is'} "
            f"no better than guessing. Its balanced accuracy is {balanced} and its AUROC {auroc}, "
            f"where a guess has {guess['balanced_accuracy']:.1%} and 0.5."
        )
        found.append((True, text))
    if 0 < guess["log_loss"] < metrics["log_loss"]:
        text = (
            f"Its probabilities are worse than the classes' shares alone: a log loss of "
            f"{metrics['log_loss']:.2f} against {guess['log_loss']:.2f}."
        )
        found.append((True, text))
    if metrics["uneven"]:
        text = (
            f"The classes are uneven. Accuracy is {estimate(metrics)}, where always answering "
            f"{guess['class']} scores {guess['accuracy']:.1%}."
        )
        found.append((metrics["accuracy_interval"][0] <= guess["accuracy"], text))
    if never := [n for n, own in metrics["per_class"].items() if own["sensitivity"] == 0]:
        found.append((True, f"It finds no image of: {', '.join(never)}."))
    return found


def _against_own_test(metrics: Json, own: Json) -> Check:
    key = lead(metrics) if lead(metrics) in own else "accuracy"
    fell = metrics[f"{key}_interval"][1] < own[f"{key}_interval"][0]
    ending = ", so it does not carry over to this data." if fell else "."
    name = key.replace("_", " ")
    return fell, f"On its own test split the model's {name} was {estimate(own, key)}{ending}"


def _protocol(metrics: Json) -> list[Check]:
    found = []
    for name, held in metrics["protocol"]["rounds"].items():
        fell = held["images"] and held["accuracy_interval"][1] < metrics["accuracy_interval"][0]
        if fell and metrics["protocol"]["name"] == "sources":
            found.append((True, f"Trained without {name}, it scores {estimate(held)} there."))
        if tied := held["tied_to_held_out"]:
            text = f"{tied:,} other images share a patient or a copy with {name}"
            found.append((False, f"{text}, and were not trained on when it was held out."))
    return found


def _failing_sources(sources: Json) -> list[str]:
    return [
        f"{label} from {source} ({own['right']} of {own['images']} found)"
        for source, entry in sources.items()
        for label, own in entry["classes"].items()
        if own["accuracy_interval"] and own["accuracy_interval"][1] < 0.5
    ]
