"""Maps observations to actions. Importing this package does not import TensorFlow."""

from t2r.policies.exploration import (
    GaussianExploration,
    OrnsteinUhlenbeckExploration,
    PerEpisodeExploration,
)
from t2r.policies.meta_policy import MetaPolicy
from t2r.policies.policy import CEMPolicy, Policy, RegressionPolicy

__all__ = [
    "CEMPolicy",
    "GaussianExploration",
    "MetaPolicy",
    "OrnsteinUhlenbeckExploration",
    "PerEpisodeExploration",
    "Policy",
    "RegressionPolicy",
]
