"""Runs the benchmarks: python -m benchmarks [SUITE ...] [--only REGEX] [--fresh SEED]"""

import argparse
import importlib.util
import re
import warnings

import jax
import numpy as np

from benchmarks import imported, patches, quantizers, training
from benchmarks.harness import measure, report

# Each suite, with the packages that its peers need.
SUITES = {
    "quantizers": (quantizers.forward, []),
    "gradients": (quantizers.with_gradients, ["torch", "brevitas"]),
    "col2im": (patches.col2im, ["torch"]),
    "unfold": (patches.unfold, ["torch"]),
    "pad": (patches.pad, ["torch"]),
    "training": (training.steps, ["torch", "brevitas"]),
    "qonnx": (imported.qonnx_models, []),
    "onnx": (imported.standard_models, ["torch", "huggingface_hub"]),
    "eager": (imported.eager_calls, []),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}; by default all")
parser.add_argument("--only", default="", metavar="REGEX", help="run the cases whose name this is found in")
parser.add_argument("--fresh", type=int, metavar="SEED", help="draw shapes that nothing was tuned to")
options = parser.parse_args()
if unknown := set(options.suites) - set(SUITES):
    parser.error(f"unknown suite {unknown.pop()}")

warnings.simplefilter("ignore")
print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}")
for name in options.suites or SUITES:
    cases, packages = SUITES[name]
    if absent := [package for package in packages if not importlib.util.find_spec(package)]:
        print(f"{name}: skipped, needs {' and '.join(absent)}")
        continue
    rng = None if options.fresh is None else np.random.default_rng(options.fresh)
    if results := [measure(case) for case in cases(rng) if re.search(options.only, case.name)]:
        report(name, results)
