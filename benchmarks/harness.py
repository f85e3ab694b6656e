"""Checks that contenders agree, times them in turns, and prints the ratios."""

import dataclasses
import statistics
import sys
import time
from collections.abc import Callable

import jax
import numpy as np
from rich.console import Console
from rich.table import Table

SLICE_SECONDS = 0.06  # of calls to one contender, before the next has its turn


def to_torch(x):
    """A tensor on the kind of device that JAX uses."""
    import torch

    return torch.tensor(np.asarray(x), device=torch_device())


def torch_device():
    import torch

    return "cuda" if jax.default_backend() == "gpu" and torch.cuda.is_available() else "cpu"


@dataclasses.dataclass
class Case:
    name: str
    ours: Callable
    peers: dict[str, Callable]
    tolerance: float = 1e-4  # relative to the norm
    compared: int | None = None  # how many of the results must agree, if not all
    warm_up: int = 2  # further calls of ours before the timing
    note: Callable[[], str] = str


@dataclasses.dataclass
class Result:
    name: str
    seconds: float
    peer: str
    peer_seconds: float
    ratios: list[float]  # the peer's time over ours, by round
    first_call: float
    peer_first_call: float  # the longest of any peer
    note: str

    @property
    def ratio(self):
        return statistics.median(self.ratios)


def ort_call(model, *inputs):
    """ONNX Runtime with all its optimizations."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, onnxruntime.get_available_providers())
    feed = {port.name: x for port, x in zip(session.get_inputs(), inputs)}
    return lambda: session.run(None, feed)


def timed(function):
    start = time.perf_counter()
    result = jax.block_until_ready(function())
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start, result


def median_time(function):
    time.sleep(0.03)  # lets the last contender's worker threads stop spinning
    times, end = [timed(function)[0]], time.perf_counter() + SLICE_SECONDS
    while time.perf_counter() < end or (len(times) < 3 and times[0] < 0.2):
        times.append(timed(function)[0])
    return statistics.median(times[1:] or times)


def flat(result):
    leaves = jax.tree.leaves(result)
    return [np.asarray(x.detach().cpu() if hasattr(x, "detach") else x, np.float64).ravel() for x in leaves]


def measure(case, rounds):
    first_call, expected = timed(case.ours)
    first_calls = {}
    for name, peer in case.peers.items():
        first_calls[name], result = timed(peer)
        for a, b in list(zip(flat(result), flat(expected), strict=True))[: case.compared]:
            if not (error := np.linalg.norm(a - b) / (np.linalg.norm(b) or 1)) <= case.tolerance:
                raise AssertionError(f"{case.name}: {name} disagrees with jaxq by {error:.2g}")
    for _ in range(case.warm_up):
        timed(case.ours)
    contenders = {"jaxq": case.ours, **case.peers}
    rounds = [{name: median_time(function) for name, function in contenders.items()} for _ in range(rounds)]
    medians = {name: statistics.median(times[name] for times in rounds) for name in contenders}
    peer = min(case.peers, key=medians.get)
    ratios = [times[peer] / times["jaxq"] for times in rounds]
    return Result(
        case.name, medians["jaxq"], peer, medians[peer], ratios, first_call, max(first_calls.values()), case.note()
    )


def report(title, results):
    caption = f"geometric mean {statistics.geometric_mean(result.ratio for result in results):.2f}x"
    headers = (
        "case",
        "jaxq ms",
        "fastest peer",
        "its ms",
        "speed-up",
        "spread",
        "first call s",
        "the slowest peer's",
        "",
    )
    table = Table(*headers, title=title, caption=caption, box=None)
    for r in results:
        table.add_row(
            *(r.name, f"{r.seconds * 1e3:.3f}", r.peer, f"{r.peer_seconds * 1e3:.3f}", f"{r.ratio:.2f}x"),
            *(
                f"{min(r.ratios):.2f}-{max(r.ratios):.2f}",
                f"{r.first_call:.2f}",
                f"{r.peer_first_call:.2f}",
                r.note,
            ),
        )
    Console(width=190).print(table)
