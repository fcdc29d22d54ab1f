import subprocess
import sys


def test_runtime_imports_without_tensorflow():
    code = """
import importlib, pkgutil, sys
sys.modules.update(dict.fromkeys(["tensorflow", "keras", "gin", "absl"]))
import t2r.jax_runtime as package
for module in pkgutil.iter_modules(package.__path__):
    print(importlib.import_module(f"{package.__name__}.{module.name}").__name__)
"""
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert "t2r.jax_runtime.runner" in output
