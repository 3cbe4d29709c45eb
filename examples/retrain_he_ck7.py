"""Retrain the default model from the two pancreas slides, and see whether the result should replace it.

    python retrain_he_ck7.py SECTIONS FOLDER [options of virtstain train]

SECTIONS holds pancreas-he.svs, pancreas-ck7-p40.tif and node-he.jpg: the cases pancreas-adenosquamous and
insidious-lymph-node-metastasis of the Pathology Atlas (doi:10.5281/zenodo.6382734). It needs a GPU, unless
the options make it small. Repeat the command to resume.
"""

import csv
import subprocess
import sys
from pathlib import Path

import virtstain
from virtstain import Box, EvalOptions, InferOptions

HELD_OUT_ARM = Box(9728, 7680, 3584, 3584)
SMALL_NODES = Box(6000, 0, 1886, 4401)
"""Marker-negative, and in neither model's training data."""
LEAST_GAIN, MOST_POSITIVE = 0.05, 0.02

sections, folder = (Path(argument).resolve() for argument in sys.argv[1:3])
he, ihc, model = sections / "pancreas-he.svs", sections / "pancreas-ck7-p40.tif", folder / "model"
folder.mkdir(parents=True, exist_ok=True)
with (folder / "pairs.csv").open("w", newline="", encoding="utf-8") as table:
    csv.writer(table).writerows([("source", "target", "holdout"), (he, ihc, HELD_OUT_ARM)])

stains = "--target-stain", "CK7/p40", "--chromogen", "red", "--chromogen", "dab"
train = "train", "--pairs", folder / "pairs.csv", "--out", model, "--mpp", "1.05", *stains
if status := subprocess.run([sys.executable, "-m", "virtstain", *train, *sys.argv[3:]]).returncode:
    sys.exit(status)

transform = next((model / "training/transforms").glob("*.json"))
correlations, positive = {}, {}
for name, chosen in (("built-in", "he-ck7"), ("retrained", model)):
    arm = InferOptions(region=HELD_OUT_ARM, overwrite=True)
    virtual = virtstain.infer(he, folder / f"{name}-arm.ome.tiff", arm, model=chosen).output
    scores = virtstain.evaluate(ihc, virtual, he, EvalOptions(transform=transform, field_size=256)).summary
    correlations[name] = scores["markers"]["red"]["correlation"] or 0
    nodes = InferOptions(slide_mpp=1, region=SMALL_NODES, overwrite=True)
    stained = virtstain.infer_cohort(
        [sections / "node-he.jpg"], folder / f"{name}-nodes", nodes, model=chosen
    )
    positive[name] = stained.slides[0].areas.share("red")
    print(f"{name}: CK7 correlation {correlations[name]:.2f} on the arm; nodes {positive[name]:.1%} positive")

is_better = correlations["retrained"] >= correlations["built-in"] + LEAST_GAIN
print("Replace" if is_better and positive["retrained"] <= MOST_POSITIVE else "Keep", "the built-in weights.")
