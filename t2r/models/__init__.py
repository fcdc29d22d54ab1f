"""The model interface, the built-in models, and BuiltModel, which creates a model's variables."""

from t2r.models.abstract_model import AbstractT2RModel
from t2r.models.behavior_cloning import BehaviorCloningModel
from t2r.models.core.built_model import BuiltModel
from t2r.models.core.precision import keep_float32
from t2r.models.critic_model import CriticModel
from t2r.models.ctc_model import CTCModel
from t2r.models.gradients import pcgrad
from t2r.models.maml.model import MAMLModel
from t2r.models.supervised_models import ClassificationModel, RegressionModel

__all__ = [
    "AbstractT2RModel",
    "BehaviorCloningModel",
    "BuiltModel",
    "CTCModel",
    "ClassificationModel",
    "CriticModel",
    "MAMLModel",
    "RegressionModel",
    "keep_float32",
    "pcgrad",
]
