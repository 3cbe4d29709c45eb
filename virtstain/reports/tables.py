"""An evaluation's summary as rows of text, for the terminal and the web page alike."""

from typing import Any

Summary = dict[str, Any]
Rows = list[list[str]]
"""The first row is the header."""

_OTHER_SCORES = {
    "Brightness correlation": ("brightness_correlation", ".2f"),
    **{f"Detail at {n} px, against real": (f"detail_{n}px", ".0%") for n in (2, 4, 8, 16)},
    "Seam score, median": ("seam", ".2f"),
    "Fields with a seam": ("seamed_fields", ".0%"),
    "Stain on glass": ("stain_on_glass", ".1%"),
    "Nuclei kept": ("nuclei_kept", ".0%"),
    "Nuclei invented": ("nuclei_invented", ".0%"),
}


def number(value: float | None, style: str = ".2f") -> str:
    return "-" if value is None else format(value, style)


def spread(values: Summary) -> str:
    """As in Table 1 of Lahiani et al."""
    return "{} ({}) ± {}".format(*(number(values[key], ".3f") for key in ("mean", "median", "std")))


def columns(summary: Summary) -> Summary:
    return summary["models"] | ({"source (control)": summary["source"]} if summary["source"] else {})


def overall(summary: Summary) -> Rows:
    models = columns(summary).values()
    rows = [
        ["", *columns(summary)],
        ["CW-SSIM: mean (median) ± SD", *(spread(model["cwssim"]) for model in models)],
        ["  by chance", *(spread(model["chance"]) for model in models)],
    ]
    for name in summary["markers"]:
        found = [model["markers"][name] for model in models]
        real = number(found[0]["real_area"], ".1%")
        rows += [
            [f"{name}: positive area (real: {real})", *(number(m["virtual_area"], ".1%") for m in found)],
            ["  Dice (by chance)", *(f"{number(m['dice'])} ({number(m['chance_dice'])})" for m in found)],
            ["  correlation", *(number(m["correlation"]) for m in found)],
        ]
    for title, (key, style) in _OTHER_SCORES.items():
        if summary["source"] or not key.startswith("nuclei"):
            rows.append([title, *(number(model[key], style) for model in models)])
    return rows


def by_group(summary: Summary, group: str) -> Rows:
    """CW-SSIM for each of the `slides` or `patients`."""
    models = columns(summary)
    return [
        [group[:-1].capitalize(), "Fields", *(title for name in models for title in (name, "by chance"))],
        *(
            [
                name,
                str(first["fields"]),
                *(cell for model in models.values() for cell in _with_chance(model[group][name])),
            ]
            for name, first in summary[group].items()
        ),
    ]


def _with_chance(scores: Summary) -> tuple[str, str]:
    return spread(scores["cwssim"]), number(scores["chance"]["mean"], ".3f")


def comparisons(summary: Summary) -> list[str]:
    lines, unit = [], summary["parameters"]["grouped_by"] + "s"
    for c in summary["comparisons"]:
        low, high = (number(end, "+.1%") for end in c["interval_95"] or (None, None))
        interval = f"95% interval {low} to {high}" if c["interval_95"] else f"an interval needs two {unit}"
        lines.append(
            f"{c['model']} against {c['baseline']}: mean CW-SSIM {number(c['relative_gain'], '+.1%')} "
            f"({interval}); "
            f"higher in {number(c['patients_improved'], '.0%')} of {unit} (n = {c['patients']})."
        )
    return lines


def method(summary: Summary) -> str:
    used = summary["parameters"]
    sizes = ", ".join(f"{width} x {height}" for width, height in used["field_px"][:3])
    left_out = ", ".join(f"{count} ({reason})" for reason, count in summary["fields_left_out"].items())
    return (
        f"{summary['fields']} fields of {sizes}{' and other' * (len(used['field_px']) > 3)} px at "
        f"{', '.join(map(str, used['mpp'][:3])) or 'unknown'} µm/px, "
        f"at least {used['least_tissue']:.0%} tissue; left out: {left_out or 'none'}. "
        f"CW-SSIM: {' or '.join(map(str, used['levels']))} levels, {used['orientations']} orientations, "
        f"K = {used['k']}. Positive: optical density over {used['marker_threshold_od']}. "
        f"Seam: score over {used['seam_threshold']:g}."
    )


def concerns(summary: Summary) -> list[str]:
    return [
        *(
            f"{name}: {text}"
            for name, model in summary["models"].items()
            for text in model["findings"].values()
        ),
        *summary["warnings"],
        *(f"{name} failed: {cause}" for name, cause in summary["failed"].items()),
    ]
