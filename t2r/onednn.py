"""Enables TensorFlow's oneDNN kernels, which by default it uses only on some AVX-512 processors."""

import logging
import os
import platform
import sys

_VARIABLE = "TF_ENABLE_ONEDNN_OPTS"
_IS_X86 = platform.machine() in ("x86_64", "AMD64")


def enable_onednn() -> None:
    """Sets TF_ENABLE_ONEDNN_OPTS=1 on x86-64, unless it is set or TensorFlow is imported."""
    if _IS_X86 and "tensorflow" not in sys.modules:
        os.environ.setdefault(_VARIABLE, "1")


def warn_if_onednn_is_disabled() -> None:
    """Logs a warning if the import order, and not the user's setting, left oneDNN disabled."""
    from tensorflow.python.util._pywrap_util_port import IsMklEnabled

    if _IS_X86 and os.environ.get(_VARIABLE, "1") == "1" and not IsMklEnabled():
        logging.getLogger("t2r").warning(
            "TensorFlow was imported before t2r, so oneDNN is off and convolutions are slower. "
            f"Import t2r before tensorflow and keras, or start Python with {_VARIABLE}=1."
        )
