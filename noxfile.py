"""Development tasks. `nox` runs the checks and the tests on both Pythons; `nox -l` lists the rest."""

import nox

nox.options.sessions = ["lint", "tests"]


@nox.session
def lint(session):
    """Checks style, types and the direction of imports."""
    session.install("-e", ".[lint]")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy")
    session.run("lint-imports")


@nox.session(python=["3.11", "3.12"])
def tests(session):
    """Runs the tests that need no large peer. Arguments after `--` go to pytest."""
    session.install("-e", ".[test]")
    session.run("pytest", "-n", "auto", *session.posargs)


@nox.session
def bench(session):
    """Runs the benchmarks. Arguments after `--` go to `python -m benchmarks`."""
    session.install("-e", ".[test,peers]")
    session.run("python", "-m", "benchmarks", *session.posargs)


@nox.session(python="3.11")
def vendors(session):
    """Records again what Paddle's and OpenVINO's kernels give."""
    session.install("paddlepaddle==3.3.1", "openvino", "setuptools")
    session.run("python", "tests/data/record_vendors.py")


@nox.session(python="3.11")
@nox.parametrize(
    ("script", "packages"),
    [
        nox.param("export_paddle.py", ["paddlepaddle==3.3.1", "paddle2onnx", "packaging", "setuptools"], id="paddle"),
        nox.param("export_tensorflow.py", ["tensorflow-cpu", "tf2onnx"], id="tensorflow"),
    ],
)
def exports(session, script, packages):
    """Writes again the test files that come from paddle2onnx and tf2onnx."""
    session.install(*packages)
    session.run("python", f"tests/data/{script}")
