"""Generate a pair of sections, stain the H&E, and score the result: python stain_and_score.py FOLDER"""

import sys
from pathlib import Path

import virtstain

folder = Path(sys.argv[1])
specimen = virtstain.Specimen(width=1536, height=1024)
he = virtstain.write_sample(folder / "he.ome.tiff", specimen)
ihc = virtstain.write_sample(folder / "ihc.ome.tiff", specimen, "ihc")

result = virtstain.infer(he, folder / "virtual.ome.tiff")
evaluation = virtstain.evaluate(ihc, result.output, source=he, options=virtstain.EvalOptions(field_size=512))

scores = evaluation.summary
print(f"CW-SSIM {scores['cwssim']['mean']:.2f}, by chance {scores['chance']['mean']:.2f}")
print(virtstain.save_report(evaluation, folder / "report", overwrite=True))
