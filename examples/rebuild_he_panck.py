"""Rebuild the built-in model he-panck, and score its recipe on collections that are left out of training.

    python examples/rebuild_he_panck.py DATA OUT

DATA holds the folders epithelium, dab-her2 and sections; the model's NOTICE says where they come from. The
model appears in OUT/he-panck. It takes about an hour of one core, and the same command resumes it.
"""

import argparse
import csv
import json
import shutil
import zlib
from pathlib import Path

import numpy as np
from PIL import Image

import virtstain

RUNS = {
    # Each run, and the collections that it leaves out. The first gives the painter, and the second the model.
    "painter": (),
    "all": (),
    "colon": ("colon-ebhi", "bone-osteosarcoma"),
    "prostate": ("prostate-rings", "colon-crc", "breast-bcss"),
    "lung": ("lung-wsss4luad", "oral-ocdc", "node-camelyon16"),
}
TUNED_ON_HALF = ("colon-ebhi", "colon-crc", "prostate-rings", "bone-osteosarcoma")
"""Half of each of these helped to choose the recipe, so only the other half is scored."""
VALIDATION_PATIENTS = ("gt2012324", "gt2014667", "gt2016906", "gt2100120")
OUTLINES = Path(__file__).with_name("he_panck_outlines.json")
"""Rough, model-labelled outlines of tissue that a first model got wrong, such as smooth muscle and mucin."""
STEPS, SHORT_STEPS, PAINTER_STEPS = 3500, 1200, 6000


def write_csv(path: Path, rows: list[dict]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(name for row in rows for name in row)))
        writer.writeheader()
        writer.writerows(rows)
    return path


def labelled_rows(data: Path) -> list[dict]:
    folder = data / "epithelium"
    with (folder / "labels.csv").open() as file:
        return [
            row | {"source": folder / row["source"], "labels": folder / row["labels"]}
            for row in csv.DictReader(file)
        ]


def outlined_rows(data: Path, folder: Path) -> list[dict]:
    """The atlas's images without masks. Where they have no outline either, they teach it to be consistent."""
    outlines, rows = json.loads(OUTLINES.read_text()), []
    for image in sorted((data / "epithelium/atlas-unlabelled").glob("*.jpg")):
        features = [
            {
                "type": "Feature",
                "properties": {"classification": {"name": drawn["class"]}},
                "geometry": {"type": "Polygon", "coordinates": [drawn["outline"] + drawn["outline"][:1]]},
            }
            for drawn in outlines
            if drawn["image"] == image.stem
        ]
        row = {"source": image, "collection": "atlas-organs", "patient": image.stem.rpartition("-")[0]}
        if features:
            row["labels"] = folder / f"{image.stem}.geojson"
            row["labels"].write_text(json.dumps({"type": "FeatureCollection", "features": features}))
        rows.append(row)
    return rows


def generated_rows(folder: Path) -> list[dict]:
    """Drawn tissue like that of `virtstain sample`, from other seeds than its default."""
    rows = []
    for seed in (101, 102, 103):
        specimen = virtstain.Specimen(640, 640, mpp=1, seed=seed, dense=seed > 101)
        source, labels = folder / f"generated-{seed}.png", folder / f"generated-{seed}-mask.png"
        Image.fromarray(specimen.render(specimen.bounds)).save(source)
        Image.fromarray(specimen.marker(specimen.bounds).astype(np.uint8)).save(labels)
        rows.append({"source": source, "labels": labels, "collection": "generated", "patient": "generated"})
    return rows


def train(data: Path, out: Path, run: str, steps: int | None, painter: str) -> Path:
    folder = out / "inputs" / run
    folder.mkdir(parents=True, exist_ok=True)
    rows = [*labelled_rows(data), *outlined_rows(data, folder), *generated_rows(folder)]
    for row in rows:
        is_held = row["collection"] in RUNS[run] if RUNS[run] else row["patient"] in VALIDATION_PATIENTS
        row["split"] = "validation" if is_held else "train"
    for ihc in (*sorted((data / "dab-her2").glob("*.jpg")), data / "sections/biopsy-chromogranin.jpg"):
        rows.append({"target": ihc, "patient": ihc.stem})
    options = virtstain.TrainOptions(
        slide_mpp=1,
        steps=steps or (STEPS if run == "all" else SHORT_STEPS),
        painter=painter,
        painter_steps=steps or PAINTER_STEPS if run == "painter" else 0,
        check_every=2000,
        name="he-panck",
        target_stain="pan-cytokeratin",
    )
    table = write_csv(folder / "table.csv", rows)
    say = lambda event: event.message and print(event.message, flush=True)  # noqa: E731
    return virtstain.train(pairs=table, out=out / "runs" / run, options=options, progress=say).model


def is_scored(row: dict) -> bool:
    name = row["patient"] if row["collection"] == "colon-ebhi" else "/".join(row["source"].parts[-2:])
    return row["collection"] not in TUNED_ON_HALF or zlib.crc32(name.encode()) % 2 == 1


def score(data: Path, out: Path, model: Path, collection: str) -> dict:
    """Stain a left-out collection as users would, and score its pixels: all, the doubted, and the rest."""
    folder = out / "scores" / collection
    rows = [row for row in labelled_rows(data) if row["collection"] == collection and is_scored(row)]
    options = virtstain.InferOptions(slide_mpp=1, preview=False, overwrite=True)
    stained = virtstain.infer_cohort(
        [row["source"] for row in rows], folder / "virtual", options, model=model
    )
    cases = {"all": [], "doubted": [], "rest": []}
    for row in rows:
        virtual = folder / "virtual" / f"{row['source'].stem}.ome.tiff"
        labels = np.asarray(Image.open(row["labels"]))
        is_doubted = np.zeros(labels.shape, bool)
        with virtstain.open_slide(virtual) as slide:
            if (doubt := slide.provenance.quality.map) is not None:
                squares = (doubt.ratios() > 1).repeat(doubt.cell_px, 0).repeat(doubt.cell_px, 1)
                is_doubted = squares[: labels.shape[0], : labels.shape[1]]
        for part, is_kept in (("all", True), ("doubted", is_doubted), ("rest", ~is_doubted)):
            if ((kept := np.where(is_kept, labels, 255).astype(np.uint8)) != 255).any():
                Image.fromarray(kept).save(path := folder / f"{row['source'].stem}-{part}.png")
                cases[part].append({"labels": path, "virtual": virtual, "source": row["source"]})
    found = {"images": len(cases["all"]), "flagged": sum(bool(s.quality.flags) for s in stained.slides)}
    for part, own in cases.items():
        if own:
            table = write_csv(folder / f"{part}.csv", own)
            evaluation = virtstain.evaluate_labels_table(
                table, virtstain.EvalOptions(slide_mpp=1, positive=("1",))
            )
            counts = sum((each.counts for each in evaluation.scores[1:]), evaluation.scores[0].counts)
            found[part] = evaluation.summary["models"]["virtual"] | {
                "wrong": counts.error_share,
                "squares": counts.total,
            }
    return found


def publish(trained: Path, folder: Path, scores: dict[str, dict]) -> None:
    """The trained model without its training folder, and with a card that says what it is."""
    from virtstain.modelstore.model import save_model

    card = virtstain.load_model(trained).card
    found = [
        f"{name} {own['all']['dice']:.2f} (marking everything {own['all']['marking_everything']['dice']:.2f})"
        for name, own in scores.items()
        if own["all"]["dice"] is not None
    ]
    sarcoma = 1 - scores["bone-osteosarcoma"]["all"]["specificity"]
    description = (
        "It learnt where the marker is from masks of the epithelium, and what it looks like from unpaired "
        "DAB sections stained for HER2 and chromogranin. It never saw a real pan-cytokeratin pair. The "
        "masks show colon, lung, breast, prostate, oral mucosa and lymph node metastases. Rough, "
        "model-labelled outlines add skin, liver, pancreas and kidney. Tissue without epithelium includes "
        "bone, sarcoma, lymphoma, spleen, brain, muscle, mucin and fat. It saw stomach, small bowel and "
        "endometrium without labels of their epithelium, and three small generated slides. The marker "
        f"branch started from ImageNet's ResNet-18, and trained for {STEPS:,} steps."
    )
    limits = (
        "It marks what looks like epithelium. It has no clinical validity, and is no substitute for a real "
        "stain.",
        "It misses single cells and small groups, as in lobular and signet-ring carcinoma or in "
        "micrometastases.",
        "It is wrong on tumours whose keratin does not follow their look. It may mark melanoma, "
        "epithelioid sarcoma and cartilage, and miss sarcomatoid carcinoma.",
        "It misses some flattened squamous cells, such as the top of the epidermis, and thin strands. It "
        "may mark small vessels and loose fragments.",
        "The strength of the brown follows the H&E and the model's confidence. It is no measure of keratin.",
        f"Dice on collections that were left out of shorter runs of the same recipe: {', '.join(found)}.",
        f"With osteosarcoma left out, it falsely marked {sarcoma:.0%} of that tissue.",
    )
    facts = {
        "training_data": card.training_data.model_copy(update={"description": description}),
        "licence": "Apache-2.0; the training data are credited in NOTICE",
        "caveat": "Predicts epithelium, and misses single cells",
        "limits": limits,
    }
    shutil.rmtree(folder, ignore_errors=True)
    save_model(folder, card.model_copy(update=facts), (trained / "weights.safetensors").read_bytes())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--only", choices=RUNS, help="Do one run, so that several can go side by side.")
    parser.add_argument("--steps", type=int, help="Shorten every run, to try the script.")
    arguments = parser.parse_args()
    data, out, scores = arguments.data.resolve(), arguments.out.resolve(), {}
    for run in [arguments.only] if arguments.only else RUNS:
        painter = "new" if run == "painter" else str(out / "runs/painter")
        model = train(data, out, run, arguments.steps, painter)
        for collection in RUNS[run]:
            scores[collection] = score(data, out, model, collection)
            print(collection, json.dumps(scores[collection]), flush=True)
    if not arguments.only:
        (out / "scores.json").write_text(json.dumps(scores, indent=1))
        publish(out / "runs/all", out / "he-panck", scores)


if __name__ == "__main__":
    main()
