import cv2
import numpy as np

import virtstain
from tests.helpers import stain, write_tiff
from virtstain.metrics.markers import Unmixer, pooled
from virtstain.slides.provenance import CHROMOGENS


def test_guidance_places_a_marker_that_darkness_does_not_show(tmp_path):
    specimen = virtstain.Specimen(1280, 1024, mpp=2, chromogen="dab", dense=True, seed=1)
    truth = specimen.marker(specimen.bounds)
    # Fade the nests until they are, on average, just as dark as the rest.
    density = -np.log(specimen.render(specimen.bounds).clip(1) / 250)
    fading = density[~truth].mean(0) / density[truth].mean(0) - 1
    he = 250 * np.exp(-density * (1 + fading * cv2.blur(truth.astype(float), (3, 3))[..., None]))
    source = write_tiff(tmp_path / "he.tif", he.clip(0, 255).astype(np.uint8), 2)
    write_tiff(tmp_path / "ihc.tif", specimen.render(specimen.bounds, "ihc"), 2)
    (tmp_path / "pairs.csv").write_text("source,target\nhe.tif,ihc.tif\n")
    held_out = virtstain.Box(896, 0, 384, 1024)

    def correlation(image, grain=1):
        cut = [slice(s.start // grain, s.stop // grain) for s in held_out.slices]
        return np.corrcoef(
            pooled(image[*cut], 16 // grain).ravel(), pooled(truth[held_out.slices], 16).ravel()
        )[0, 1]

    def learn(name, **options):
        options = virtstain.TrainOptions(
            preset="tiny",
            width=8,
            blocks=2,
            crop_size=48,
            steps=300,
            check_every=300,
            holdout=held_out,
            device="cpu",
            **options,
        )
        result = virtstain.train(pairs=tmp_path / "pairs.csv", out=tmp_path / name, options=options)
        dab = Unmixer([CHROMOGENS["dab"]])(stain(source, tmp_path / f"{name}.png", result.model), 241)
        return correlation(dab[..., 0], grain=4), result.scores["DAB_correlation"]

    assert abs(correlation(he.mean(2))) < 0.15
    (guided, reported), (unpaired, _) = learn("guided"), learn("unpaired", guide_weight=0)
    print(f"Darkness {correlation(he.mean(2)):.2f}, guided {guided:.2f}, unpaired {unpaired:.2f}")
    assert min(guided, reported) >= 0.8
    assert guided > unpaired + 0.1
