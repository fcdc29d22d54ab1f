"""The modes in which a model runs, and the reserved keys of prediction."""

import enum


class ModeKeys(enum.StrEnum):
    """The mode of a model call: `TRAIN` ('train'), `EVAL` ('eval') or `PREDICT` ('infer')."""

    TRAIN = "train"
    EVAL = "eval"
    PREDICT = "infer"


# The feature that an export adds if its model samples: one integer seed per example.
SAMPLING_SEED = "sampling_seed"
# The key prefix of the outputs that a MAMLModel computes before adaptation.
UNADAPTED = "unadapted"
