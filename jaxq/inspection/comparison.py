"""`compare`: the first node at which jaxq and a reference runtime part, and why."""

import dataclasses
from collections.abc import Iterator
from typing import Any, Literal, get_args

import jax
import numpy as np

from jaxq.errors import JaxqError
from jaxq.importer import OnnxModule
from jaxq.importer import inputs as call_inputs
from jaxq.importer.graph import Graph, Node, Port
from jaxq.importer.interpreter import blaming
from jaxq.importer.reader import Source
from jaxq.importer.registry import operator_of
from jaxq.importer.values import NeedsValueError, plain
from jaxq.inspection.references import REFERENCES, Tensors, runner
from jaxq.ops.arguments import choice, is_float
from jaxq.ops.linear import CODE_TYPES

Verdict = Literal["agree", "rounding", "tie", "fault"]  # from the best to the worst
# These turn a last bit of their input into a whole step.
_STEPS = {
    *("Quant", "IntQuant", "FloatQuant", "BipolarQuant", "Trunc", "MultiThreshold", "QuantAvgPool2d"),
    *(
        "QuantizeLinear",
        "DequantizeLinear",
        "DynamicQuantizeLinear",
        "DynamicQuantizeMatMul",
        "DynamicQuantizeLSTM",
        "Cast",
    ),
    *("Round", "Floor", "Ceil", "Sign", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal"),
    *("ArgMax", "ArgMin", "TopK", "Hardmax"),
}
_CANCELLING = {"Relu", "LeakyRelu", "Add", "Sub"}
_MOST_TIES = 0.02  # of a fused integer kernel's codes, which it rounds after arithmetic of its own choosing


@dataclasses.dataclass(frozen=True)
class Comparison:
    """The result of `compare`. It prints as a sentence.

    Attributes:
        verdict: `"agree"`; `"tie"` if a value on a rounding boundary went the other way; `"rounding"` if float
            errors added up past the tolerance; `"fault"` if a node gives another result for the very same inputs.
        reference: The runtime that jaxq was compared with.
        compared: How many nodes were compared.
        node: The name of the first node that is at fault, or else of the first that differs.
        op_type: Its operator.
        differing: How many elements of its result differ.
        elements: How many there are.
        largest: The largest difference among them.
        output_error: The largest difference in the model's outputs, relative to their largest magnitude.
    """

    verdict: Verdict
    reference: str
    compared: int
    output_error: float
    node: str | None = None
    op_type: str | None = None
    differing: int = 0
    elements: int = 0
    largest: float = 0.0

    def __str__(self) -> str:
        if self.verdict == "agree":
            return f"jaxq and {self.reference} agree on all {self.compared} nodes that were compared."
        cause = {
            "fault": "This is a fault in one of them: the node got the very same inputs in both.",
            "tie": "This is no fault: these values lie on a rounding tie, which the last bit of a float sum breaks.",
            "rounding": "This is no fault: float errors add up. Each node agrees when it gets the same inputs.",
        }[self.verdict]
        return (
            f"jaxq and {self.reference} first differ at the {self.op_type} node {self.node!r}, "
            f"in {self.differing:,} of {self.elements:,} values and by up to {self.largest:.3g}. {cause} "
            f"The outputs differ by up to {self.output_error:.2g} of their largest value."
        )


def compare(source: Source, *inputs: Any, reference: str | None = None, tolerance: float = 1e-4) -> Comparison:
    """Runs a file in jaxq and in a reference runtime, and names the first node that disagrees.

    Each node also runs by itself on the reference's inputs, so that a flipped tie cannot hide a later fault.

    Args:
        source: A path, the file's bytes, or an `onnx.ModelProto`.
        *inputs: In the graph's order, or as one dict by name.
        reference: `"onnxruntime"` or `"qonnx"`. By default qonnx if the file has its operators.
        tolerance: The difference that float tensors may have, relative to their largest magnitude.
    """
    model = OnnxModule(source, frozen=True)
    model.set_attributes(deterministic=None, use_running_average=None)  # as the file says
    plan = model.plan
    is_qonnx = any(node.domain.startswith("qonnx") for node in plan.graph.walk())
    reference = choice("reference", reference or ("qonnx" if is_qonnx else "onnxruntime"), REFERENCES)
    nodes = list(_comparable(plan.graph))
    with blaming(plan.label):
        feeds = list(_feeds(model, inputs))
    every = _tensors(model, feeds[0], [name for node in nodes for name in node.outputs if name])
    # Runtimes return types that NumPy lacks as bytes, or not at all. The nodes that read them show any difference.
    names = [name for name, y in every.items() if isinstance(y, jax.Array) and y.dtype.type.__module__ == "numpy"]
    with blaming(plan.label), blaming(reference, "it cannot run the model"):
        run = runner(reference, source, feeds[0], names)
    comparer, results = _Comparer(model, nodes, reference, tolerance), []
    for feed in feeds:
        with blaming(plan.label), blaming(reference, "it cannot run the model"):
            theirs = {name: y for name, y in run(feed).items() if isinstance(y, np.ndarray)}
        results.append(comparer.compare(feed, _tensors(model, feed, list(every)), theirs))
    worst = max(results, key=lambda result: get_args(Verdict).index(result.verdict))
    return dataclasses.replace(worst, output_error=max(result.output_error for result in results))


def _tensors(model: OnnxModule, feed: Tensors, names: list[str]) -> Tensors:
    results: Any = model(feed, outputs=names) if names else ()
    return dict(zip(names, [results] if len(names) == 1 else results))


def _comparable(graph: Graph) -> Iterator[Node]:
    """The nodes that do not depend on random numbers."""
    random: set[str] = set()
    for node in graph.nodes:
        if (operator_of(node).random and node.op_type != "Dropout") or not random.isdisjoint(node.reads):
            random.update(node.outputs)
        else:
            yield node


def _feeds(model: OnnxModule, inputs: Any) -> Iterator[Tensors]:
    """The inputs in batches of the size that the file declares, which the reference insists on."""
    given = call_inputs.bind(model.inputs, inputs)
    feed = {port.name: call_inputs.convert(port, given[port.name], False, static=True) for port in model.inputs}
    batch, batched = call_inputs.find_batch(model.inputs, feed)
    if batch is None:
        yield feed
        return
    for rows in np.arange(batch.groups * batch.size).reshape(-1, batch.size).clip(max=batch.rows - 1):
        yield feed | {name: feed[name][rows] for name in batched}


class _Comparer:
    def __init__(self, model: OnnxModule, nodes: list[Node], reference: str, tolerance: float) -> None:
        self._model, self._nodes, self._reference, self._tolerance = model, nodes, reference, tolerance

    def compare(self, feed: Tensors, ours: Tensors, theirs: Tensors) -> Comparison:
        model = self._model
        if not theirs:
            raise JaxqError(f"{model.plan.label}: it has no tensor that could be compared")
        errors = (_relative_error(ours[p.name], theirs[p.name]) for p in model.outputs if p.name in theirs)
        compared = sum(not theirs.keys().isdisjoint(node.outputs) for node in self._nodes)
        agreed = Comparison("agree", self._reference, compared, max(errors, default=0.0))
        first = next(self._differences(agreed, ours, theirs), None)
        if first is None:
            return agreed
        for found, node in self._differences(agreed, self._alone(feed, theirs), theirs):
            is_fused = node.op_type.startswith(("QLinear", "QGemm")) and theirs[node.outputs[0]].dtype.kind in "iu"
            if not (is_fused and found.largest == 1 and found.differing <= 1 + _MOST_TIES * found.elements):
                return dataclasses.replace(found, verdict="fault")
        found, node = first
        steps = node.op_type in _STEPS or theirs[node.outputs[0]].dtype in CODE_TYPES.values()
        return dataclasses.replace(found, verdict="tie" if steps else "rounding")

    def _alone(self, feed: Tensors, theirs: Tensors) -> Tensors:
        """Each node's results, from the reference's inputs."""
        plan, known = self._model.plan, feed | theirs
        # Nodes write their results under new names, and read the old ones. Those the reference lacks keep theirs.
        own = {name: f"{name}\0own" for name in theirs}
        nodes = (
            dataclasses.replace(n, outputs=tuple(own.get(name, name) for name in n.outputs)) for n in plan.graph.nodes
        )
        graph = Graph(tuple(nodes), (), ()).only(map(Port, own.values()))

        def run(variables: Any, traced: Tensors) -> Tensors:
            interpreter = plan.interpreter(key=jax.random.key(0))
            with jax.default_matmul_precision("highest"):
                results = interpreter.run(graph, plan.stored_tensors(variables) | known | traced)
            return {name: interpreter.narrow(plain(y)) for name, y in zip(own, results)}

        large = {name: x for name, x in known.items() if name not in plan.needed and x.dtype.itemsize < 8}
        with blaming(plan.label):
            try:
                return jax.jit(run)(self._model.variables(), large)
            except NeedsValueError:
                return run(self._model.variables(), {})

    def _differences(self, agreed: Comparison, ours: Tensors, theirs: Tensors) -> Iterator[tuple[Comparison, Node]]:
        for node in self._nodes:
            for name in (name for name in node.outputs if name in theirs):
                gaps = _gaps(ours[name], theirs[name])
                # These may leave only small values of large ones, whose errors they keep.
                related = [name, *(node.inputs if node.op_type in _CANCELLING else ())]
                if (wrong := gaps > max(self._allowed(theirs[n]) for n in related if n in theirs)).any():
                    found = dataclasses.replace(
                        agreed, node=node.name or name, op_type=node.op_type, elements=wrong.size
                    )
                    yield dataclasses.replace(found, differing=int(wrong.sum()), largest=float(gaps.max())), node

    def _allowed(self, expected: np.ndarray) -> float:
        if not is_float(expected.dtype) or expected.dtype.itemsize == 1:
            return 0
        return max(self._tolerance, 8 * float(jax.numpy.finfo(expected.dtype).eps)) * _magnitude(expected)


def _gaps(actual: Any, expected: np.ndarray) -> np.ndarray:
    """Absolute differences. They are infinite where only one side is NaN, and everywhere if the shapes differ."""
    a, b = np.asarray(actual).astype(float), expected.astype(float)
    if a.shape != b.shape:
        return np.full(max(b.size, 1), np.inf)
    with np.errstate(invalid="ignore"):
        return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.nan_to_num(abs(a - b), nan=np.inf, posinf=np.inf))


def _magnitude(x: np.ndarray) -> float:
    values = abs(x.astype(float))
    return float(values.max(initial=0, where=values < 1e30))  # masks hold the lowest float


def _relative_error(actual: Any, expected: np.ndarray) -> float:
    return float(_gaps(actual, expected).max(initial=0)) / (_magnitude(expected) or 1)
