"""Augment generated tiles with StyPath, and test whether that helps: python augment_and_test.py FOLDER

The settings are tiny, to finish in a minute on a laptop. VGG and DenseNet weights are downloaded once.
"""

import sys
from pathlib import Path

import virtstain

folder = Path(sys.argv[1])
tiles = virtstain.write_study(folder, virtstain.Specimen(256, 256), patients=2).tiles

result = virtstain.stypath_augment(tiles, options=virtstain.AugmentOptions(per_class=2))
print(f"Added {result.added} in {result.output}")

# The experiment takes the original dataset, and makes new images within each training fold.
options = virtstain.ExperimentOptions(counts=(2,), folds=2, size=32, epochs=3, passes=2)
experiment = virtstain.stypath_eval(tiles, folder / "experiment", options)
print(virtstain.save_stypath_report(experiment))

classifier = virtstain.load_classifier(experiment.folder / "fold-1/stypath-2")
print(*classifier.predict([tiles / "tumour/P1-1.png"], passes=10))
