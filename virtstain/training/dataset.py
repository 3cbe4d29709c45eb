"""From a listing to sections that are paired and split."""

from dataclasses import dataclass
from pathlib import Path

from virtstain.errors import UsageError
from virtstain.files import digest, fingerprint
from virtstain.training.listing import Entry, Listing
from virtstain.training.options import Reporter, TrainOptions
from virtstain.training.pairing import pair_up
from virtstain.training.sections import Section, natural_mpp, read_headers, survey, without_copies
from virtstain.training.split import hold_out


@dataclass(frozen=True)
class Dataset:
    sources: list[Section]
    targets: list[Section]
    held_out: str

    @property
    def pairs(self) -> int:
        return sum(section.partner is not None for section in self.sources)

    @property
    def identity(self) -> str:
        """Of what the user gave, whatever the files are called and wherever they are."""
        sides = [
            [
                (s.scan.fingerprint, s.slide_mpp, s.scan.entry.held_out, bool(s.held.all()), partner)
                for s in side
                for partner in [s.partner and s.partner.scan.fingerprint + s.given_transform]
            ]
            for side in (self.sources, self.targets)
        ]
        labels = [
            (s.scan.fingerprint, fingerprint([path]), s.scan.entry.collection)
            for s in self.sources
            if (path := s.scan.entry.labels)
        ]
        return digest(sides, *labels)

    @property
    def slides_seen(self) -> tuple[str, ...]:
        """Fingerprints of the slides that are trained on, wholly or in part."""
        sections = (*self.sources, *self.targets)
        return tuple(s.scan.fingerprint for s in sections if not s.scan.is_tile and not s.held.all())


def paired_sections(
    listing: Listing, options: TrainOptions, mpp: float | None, transforms: Path, reporter: Reporter
) -> tuple[list[Section], list[Section]]:
    """The sources and the targets, with the pairs among them registered."""
    scans = [
        read_headers(entries, own or options.slide_mpp, reporter)
        for entries, own in ((listing.sources, options.source_mpp), (listing.targets, options.target_mpp))
    ]
    known = {scan.fingerprint: scan for scan in scans[0] if scan.fingerprint and not scan.is_tile}
    for scan in scans[1]:
        if scan.fingerprint in known:
            raise UsageError(f"{scan.entry.path} is both a source and a target. Check the two lists.")
    mpp = mpp or natural_mpp(scans[0])
    sources, targets = (survey(side, mpp, reporter) for side in scans)
    pair_up(listing.pairs, [*targets[::-1], *sources[::-1]], options.aligned, transforms, reporter)
    return without_copies(sources), without_copies(targets)


def split_sections(sources: list[Section], targets: list[Section], reporter: Reporter) -> Dataset:
    return _told(Dataset(sources, targets, hold_out(sources, targets)), reporter)


def two_stains(
    listing: Listing, options: TrainOptions, mpp: float | None, transforms: Path, reporter: Reporter
) -> Dataset:
    return split_sections(*paired_sections(listing, options, mpp, transforms, reporter), reporter)


def one_stain(entries: list[Entry], slide_mpp: float | None, mpp: float, reporter: Reporter) -> Dataset:
    sections = without_copies(survey(read_headers(entries, slide_mpp, reporter), mpp, reporter))
    return split_sections(sections, [], reporter)


def _told(dataset: Dataset, reporter: Reporter) -> Dataset:
    sources = dataset.sources
    names = list(dict.fromkeys(s.scan.group or s.scan.entry.path.name for s in sources if s.held.any()))
    share = sum((s.tissue & s.held).sum() for s in sources) / max(sum(s.tissue.sum() for s in sources), 1)
    shown = ", ".join(names[:5]) + ", ..." * (len(names) > 5)
    reporter.say(f"Held out: {dataset.held_out}, with {share:.0%} of the source's tissue ({shown}).")
    # By content, so that the order of rows and the names of files change no crop.
    for side in (dataset.sources, dataset.targets):
        side.sort(key=lambda section: section.scan.fingerprint)
    return dataset
