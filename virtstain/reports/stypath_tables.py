"""A StyPath experiment's summary as rows and sentences, for the terminal and the web page alike."""

from typing import Any

Summary = dict[str, Any]
Rows = list[list[str]]


def overall(summary: Summary) -> Rows:
    rows = [["Arm", "Accuracy, mean ± SD", "Pooled", "Gain, in points", "95% interval"]]
    for place, (name, arm) in enumerate(summary["arms"].items()):
        accuracy, gain = arm["accuracy"], arm["gain"]
        change = [_points(gain["pooled"]), " to ".join(map(_points, gain["interval"]))] if place else ["", ""]
        rows.append(
            [name, f"{accuracy['mean']:.1%} ± {accuracy['std']:.1%}", f"{accuracy['pooled']:.1%}", *change]
        )
    return rows


def by_fold(summary: Summary) -> Rows:
    header = [
        "Arm",
        *(f"Fold {number + 1}" for number in range(summary["settings"]["folds"])),
        "Images added",
    ]
    return [header] + [
        [name, *(f"{value:.1%}" for value in arm["accuracy"]["folds"]), _span(arm["added"])]
        for name, arm in summary["arms"].items()
    ]


def by_class(summary: Summary) -> Rows:
    arms = summary["arms"]
    return [["Class", "Images", *arms]] + [
        [label, str(images), *(f"{arm['recall'][label]:.1%}" for arm in arms.values())]
        for label, images in summary["classes"].items()
    ]


def verdict(summary: Summary) -> str:
    _, *others = summary["arms"].items()
    better = [name for name, arm in others if arm["gain"]["interval"][0] > 0]
    worse = [name for name, arm in others if arm["gain"]["interval"][1] < 0]
    found = [
        f"{word} than the baseline: {', '.join(names)}."
        for word, names in (("Better", better), ("Worse", worse))
        if names
    ]
    if not found:
        return "No arm differs from the baseline beyond its interval."
    return " ".join(found) + " Any other arm is within its interval of the baseline." * (
        len(better + worse) < len(others)
    )


def method(summary: Summary) -> str:
    settings = summary["settings"]
    length = (
        "each arm for the steps of the first" if settings["equal_steps"] else "so more images mean more steps"
    )
    return (
        f"Class-weighted accuracy over {settings['passes']} dropout passes, on {summary['images']:,} images "
        f"in {settings['folds']} folds by {summary['split_by']}. {settings['classifier']} at "
        f"{settings['size']} px for {settings['epochs']} epochs ({length}); styles by "
        f"{summary['backbone']['name']}. The gain is pooled, and its interval, which holds at 95% for "
        "all arms together, is a jackknife over the "
        f"{summary['groups']:,} units that were split. It leaves out the chance in training, so repeat a "
        "close result with another --seed."
    )


def _points(share: float) -> str:
    return f"{100 * share:+.1f}"


def _span(numbers: list[int]) -> str:
    return " to ".join(map(str, sorted({min(numbers), max(numbers)})))
