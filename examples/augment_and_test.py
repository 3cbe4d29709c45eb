"""Augment generated tiles with StyPath, and test whether that helps: python augment_and_test.py FOLDER

The settings are tiny, to finish in a minute on a laptop. VGG and DenseNet weights are downloaded once.
"""

import sys
from pathlib import Path

from PIL import Image

import virtstain

folder = Path(sys.argv[1])
tiles = folder / "tiles"
tiles.mkdir(parents=True, exist_ok=True)

rows = ["path,label,patient"]
for patient in range(4):
    specimen = virtstain.Specimen(512, 512, seed=patient, dense=True)
    boxes = sorted(specimen.bounds.split(32), key=lambda box: specimen.marker(box).mean())
    for label, chosen in ("stroma", boxes[:3]), ("tumour", boxes[-3:]):
        for box in chosen:
            name = f"{patient}-{box.x}-{box.y}.png"
            Image.fromarray(specimen.render(box)).save(tiles / name)
            rows.append(f"{name},{label},{patient}")
(tiles / "labels.csv").write_text("\n".join(rows))

result = virtstain.stypath_augment(tiles, options=virtstain.AugmentOptions(per_class=2))
print(f"Added {result.added} in {result.output}")

# The experiment takes the original dataset, and makes new images within each training fold.
options = virtstain.ExperimentOptions(counts=(2,), folds=2, size=32, epochs=3, passes=2)
experiment = virtstain.stypath_eval(tiles, folder / "experiment", options)
print(virtstain.save_stypath_report(experiment))

classifier = virtstain.load_classifier(experiment.folder / "fold-1/stypath-2")
print(*classifier.predict([tiles / name], passes=10))
