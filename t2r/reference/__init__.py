"""The models, datasets and hooks of the shipped configs."""

from t2r.reference.critics import GraspingCritic, ReachCritic
from t2r.reference.digit_strings import (
    DigitStringModel,
    compose_digit_strings,
    report_digit_strings,
)
from t2r.reference.open_loop import report_action_errors
from t2r.reference.pose_offsets import adapt_with_export, record_pose_tasks
from t2r.reference.pose_regression import (
    PoseRegressionModel,
    act_with_export,
    report_pose_predictions,
)
from t2r.reference.pusht import MirroredPushT
from t2r.reference.sinusoid import SinusoidModel, sample_sinusoids

__all__ = [
    "DigitStringModel",
    "GraspingCritic",
    "MirroredPushT",
    "PoseRegressionModel",
    "ReachCritic",
    "SinusoidModel",
    "act_with_export",
    "adapt_with_export",
    "compose_digit_strings",
    "record_pose_tasks",
    "report_action_errors",
    "report_digit_strings",
    "report_pose_predictions",
    "sample_sinusoids",
]
