"""A product with its grids, as a row of plain numbers."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxq.importer.graph import Names
from jaxq.inspection.grids import Grid
from jaxq.qat.tracing import Product, Source

_WEIGHT_NAMES = ("/kernel", "/embedding")


@dataclasses.dataclass(frozen=True)
class Tensor:
    """One operand of a layer."""

    source: Source
    granularity: str | None
    has_data: bool

    @property
    def grid(self) -> Grid | None:
        return self.source.grid

    @property
    def bits(self) -> int:
        return math.ceil(self.grid.bits) if self.grid else 8 * np.dtype(self.source.dtype).itemsize

    @property
    def totals(self) -> dict[str, Any]:
        usable = self.grid and (self.has_data or self.source.label) and not np.isnan(self.grid.totals.get("noise", 0))
        return self.grid.totals if self.grid and usable else {}

    def record(self) -> dict[str, Any]:
        totals, snr, clipped = self.totals, None, None
        if "noise" in totals:
            clipped = float(totals["clipped"] / max(totals["histogram"].sum(), 1))
            with np.errstate(divide="ignore"):
                snr = float(10 * np.log10(totals["signal"] / totals["noise"])) if totals["noise"] else math.inf
        dtype = self.grid.name if self.grid else self.source.dtype.upper()
        return {"dtype": dtype, "bits": self.bits, "granularity": self.granularity, "snr_db": snr, "clipped": clipped}


@dataclasses.dataclass(frozen=True)
class Layer:
    name: str
    kind: str
    input: Tensor | None  # None for a lookup
    weight: Tensor  # or the second of two activations
    multiplications: int
    terms: int
    index: tuple[int, ...]  # in a stack of layers

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {"input": self.input, "weight": self.weight} if self.input else {"weight": self.weight}

    @property
    def accumulator_bits(self) -> int | None:
        """The width of an integer that holds any sum exactly, whatever the weights become. The bias is left out."""
        if not (self.input and self.input.grid and self.weight.grid):
            return None
        reaches = [float(end) for tensor in (self.input, self.weight) for end in tensor.grid.reach]  # type: ignore[union-attr]
        if not np.isfinite(reaches).all():
            return None
        blocks = [t.grid.group for t in self.tensors.values() if t.grid and (t.granularity or "").startswith("block")]
        ends = [min([self.terms, *blocks]) * round(a) * round(b) for a in reaches[:2] for b in reaches[2:]]
        return max(max(ends), -min(ends) - 1).bit_length() + (min(ends) < 0)

    def record(self) -> dict[str, Any]:
        weights = self.weight.source.size if self.weight.source.label else 0
        sides = {side: self.tensors[side].record() if side in self.tensors else {} for side in ("input", "weight")}
        return {
            "layer": self.name,
            "kind": self.kind,
            **{f"{side}_{key}": sides[side].get(key) for side in sides for key in sides["weight"]},
            "weights": weights,
            "weight_bytes": -(-weights * self.weight.bits // 8),
            "macs": self.multiplications,
            "bit_operations": self.multiplications * self.weight.bits * (self.input.bits if self.input else 0),
            "accumulator_bits": self.accumulator_bits,
            "in_float": not all(tensor.grid for tensor in self.tensors.values()),
        }


def layers_of(products: list[Product], has_data: bool) -> Iterator[Layer]:
    names, parent = Names(), ""
    for product in jax.device_get(products):
        x, weight = (
            product.operands[::-1] if product.operands[0].label and not product.operands[1].label else product.operands
        )
        name = weight.label
        for suffix in _WEIGHT_NAMES:
            name = f"/{name}".removesuffix(suffix)[1:] or name
        parent = name.rpartition("/")[0] if name else parent
        name = product.name or name or f"{parent}/{product.kind.lower()}".lstrip("/")
        # Layers that are stacked for a scan get a row each. Other steps of scans add up.
        stacked = product.scans[: weight.scanned] if weight.label else ()
        for index in np.ndindex(stacked):
            tensors = [_tensor(source, index, product, has_data) for source in (x, weight)]
            root, _, rest = name.partition("/")
            yield Layer(
                names.fresh("/".join([root, *map(str, index), rest]).rstrip("/") if index else name),
                product.kind,
                None if product.kind.startswith("Gather") else tensors[0],
                tensors[1],
                product.multiplications * math.prod(product.scans[len(stacked) :]),
                product.terms,
                index,
            )


def _tensor(source: Source, index: tuple[int, ...], product: Product, has_data: bool) -> Tensor:
    if (grid := source.grid) is None:
        return Tensor(source, None, has_data)
    steps = len(product.scans) - len(index)
    totals = {name: total[index].sum(tuple(range(steps)), float) for name, total in grid.totals.items()}
    grid = jax.tree.map(lambda value: value[index][(-1,) * steps], dataclasses.replace(grid, totals={}))
    source = dataclasses.replace(source, grid=dataclasses.replace(grid, totals=totals))
    if not grid.group:
        return Tensor(source, "tensor", has_data)
    if source.label:
        in_blocks = grid.group < product.terms and not grid.per_channel
        return Tensor(source, f"block of {grid.group}" if in_blocks else "channel", has_data)
    if grid.per_channel and grid.group != product.terms:
        return Tensor(source, "channel", has_data)
    return Tensor(source, f"block of {grid.group}" if grid.group < product.terms else "token", has_data)
