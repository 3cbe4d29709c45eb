"""Seamless whole-slide virtual staining. The names below load on first use, so importing this is quick."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if TYPE_CHECKING:
    from virtstain.cohort.options import CohortOptions as CohortOptions
    from virtstain.cohort.planning import plan_cohort as plan_cohort
    from virtstain.cohort.run import infer_cohort as infer_cohort
    from virtstain.errors import VirtstainError as VirtstainError
    from virtstain.evaluation.options import EvalOptions as EvalOptions
    from virtstain.evaluation.run import evaluate as evaluate
    from virtstain.evaluation.run import evaluate_table as evaluate_table
    from virtstain.geometry import Box as Box
    from virtstain.inference.inputs import save_mask as save_mask
    from virtstain.inference.options import InferOptions as InferOptions
    from virtstain.inference.options import InferResult as InferResult
    from virtstain.inference.run import infer as infer
    from virtstain.metrics.cwssim import cw_ssim as cw_ssim
    from virtstain.modelstore.importing import ModelFacts as ModelFacts
    from virtstain.modelstore.importing import import_model as import_model
    from virtstain.modelstore.model import load_model as load_model
    from virtstain.registration.run import RegisterOptions as RegisterOptions
    from virtstain.registration.run import register as register
    from virtstain.registration.storage import load_transform as load_transform
    from virtstain.reports.evaluation import save_report as save_report
    from virtstain.reports.stypath import save_stypath_report as save_stypath_report
    from virtstain.slides.samples.specimen import Specimen as Specimen
    from virtstain.slides.samples.write import write_sample as write_sample
    from virtstain.slides.slide import open_slide as open_slide
    from virtstain.stypath.arrays import style_transfer as style_transfer
    from virtstain.stypath.augment import stypath_augment as stypath_augment
    from virtstain.stypath.backbone import load_backbone as load_backbone
    from virtstain.stypath.classifier import load_classifier as load_classifier
    from virtstain.stypath.experiment import stypath_eval as stypath_eval
    from virtstain.stypath.options import AugmentOptions as AugmentOptions
    from virtstain.stypath.options import ExperimentOptions as ExperimentOptions
    from virtstain.stypath.options import StyleOptions as StyleOptions
    from virtstain.training.calibration import calibrate as calibrate
    from virtstain.training.distill import distill as distill
    from virtstain.training.options import CalibrateOptions as CalibrateOptions
    from virtstain.training.options import DistillOptions as DistillOptions
    from virtstain.training.options import SensitivityOptions as SensitivityOptions
    from virtstain.training.options import TrainOptions as TrainOptions
    from virtstain.training.options import TrainResult as TrainResult
    from virtstain.training.sensitivity import sensitivity as sensitivity
    from virtstain.training.train import train as train
    from virtstain.viewer.options import ViewOptions as ViewOptions
    from virtstain.viewer.run import view as view

_HOMES = {
    "VirtstainError": "errors",
    "EvalOptions": "evaluation.options",
    "evaluate": "evaluation.run",
    "evaluate_table": "evaluation.run",
    "cw_ssim": "metrics.cwssim",
    "RegisterOptions": "registration.run",
    "register": "registration.run",
    "load_transform": "registration.storage",
    "save_report": "reports.evaluation",
    "Box": "geometry",
    "save_mask": "inference.inputs",
    "InferOptions": "inference.options",
    "InferResult": "inference.options",
    "infer": "inference.run",
    "ModelFacts": "modelstore.importing",
    "import_model": "modelstore.importing",
    "load_model": "modelstore.model",
    "Specimen": "slides.samples.specimen",
    "write_sample": "slides.samples.write",
    "open_slide": "slides.slide",
    "save_stypath_report": "reports.stypath",
    "style_transfer": "stypath.arrays",
    "stypath_augment": "stypath.augment",
    "load_backbone": "stypath.backbone",
    "load_classifier": "stypath.classifier",
    "stypath_eval": "stypath.experiment",
    "AugmentOptions": "stypath.options",
    "ExperimentOptions": "stypath.options",
    "StyleOptions": "stypath.options",
    "train": "training.train",
    "distill": "training.distill",
    "sensitivity": "training.sensitivity",
    "TrainOptions": "training.options",
    "DistillOptions": "training.options",
    "SensitivityOptions": "training.options",
    "TrainResult": "training.options",
    "calibrate": "training.calibration",
    "CalibrateOptions": "training.options",
    "infer_cohort": "cohort.run",
    "plan_cohort": "cohort.planning",
    "CohortOptions": "cohort.options",
    "view": "viewer.run",
    "ViewOptions": "viewer.options",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'virtstain' has no attribute {name!r}")
    return getattr(import_module(f"virtstain.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
