# The public names. Each is imported from its home on first use.

from .cohort.options import CohortOptions as CohortOptions
from .cohort.planning import plan_cohort as plan_cohort
from .cohort.run import infer_cohort as infer_cohort
from .errors import VirtstainError as VirtstainError
from .evaluation.options import EvalOptions as EvalOptions
from .evaluation.run import evaluate as evaluate
from .evaluation.run import evaluate_table as evaluate_table
from .geometry import Box as Box
from .inference.inputs import save_mask as save_mask
from .inference.options import InferOptions as InferOptions
from .inference.options import InferResult as InferResult
from .inference.run import infer as infer
from .metrics.cwssim import cw_ssim as cw_ssim
from .modelstore.importing import ModelFacts as ModelFacts
from .modelstore.importing import import_model as import_model
from .modelstore.model import load_model as load_model
from .registration.run import RegisterOptions as RegisterOptions
from .registration.run import register as register
from .registration.storage import load_transform as load_transform
from .reports.evaluation import save_report as save_report
from .reports.stypath import save_stypath_report as save_stypath_report
from .slides.samples.specimen import Specimen as Specimen
from .slides.samples.study import write_study as write_study
from .slides.samples.write import write_sample as write_sample
from .slides.slide import open_slide as open_slide
from .stypath.arrays import style_transfer as style_transfer
from .stypath.augment import stypath_augment as stypath_augment
from .stypath.backbone import load_backbone as load_backbone
from .stypath.classifier import load_classifier as load_classifier
from .stypath.experiment import stypath_eval as stypath_eval
from .stypath.options import AugmentOptions as AugmentOptions
from .stypath.options import ExperimentOptions as ExperimentOptions
from .stypath.options import StyleOptions as StyleOptions
from .training.calibration import calibrate as calibrate
from .training.distill import distill as distill
from .training.options import CalibrateOptions as CalibrateOptions
from .training.options import DistillOptions as DistillOptions
from .training.options import SensitivityOptions as SensitivityOptions
from .training.options import TrainOptions as TrainOptions
from .training.options import TrainResult as TrainResult
from .training.sensitivity import sensitivity as sensitivity
from .training.train import train as train
from .viewer.options import ViewOptions as ViewOptions
from .viewer.run import view as view

__version__: str
