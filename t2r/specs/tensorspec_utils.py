"""Re-exports `t2r.specs` under the module name that Tensor2Robot uses."""

from t2r.specs import *  # noqa: F403
