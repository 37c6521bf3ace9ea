"""Collects the visible, continuous curves of a DXF document, with its blocks expanded."""

import collections
import dataclasses
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ezdxf.xclip import XClip

from metrology_core.errors import InputError
from planar_jax.cad.flattening import flatten_entity
from planar_jax.geometry.complex_points import convert_to_complex

MAX_ENTITIES = 50_000  # with blocks expanded, and each segment of a polyline or spline counted
_MAX_VERTICES = 1_000_000
_MAX_BLOCK_DEPTH = 20
_MAX_COORDINATE_MM = 1e9
_MAX_Z_RANGE_MM = 0.01
_MIN_LENGTH_MM = 1e-4
_CURVE_TYPES = {"LINE", "ARC", "CIRCLE", "ELLIPSE", "SPLINE", "LWPOLYLINE", "POLYLINE"}
_TEXT_TYPES = {"TEXT", "MTEXT", "ATTRIB", "ATTDEF"}
# These may hold a contour, so it is not safe to skip them.
_UNREADABLE_TYPES = {
    *("REGION", "BODY", "3DSOLID", "SURFACE", "PLANESURFACE", "EXTRUDEDSURFACE", "MESH"),
    *("3DFACE", "MLINE", "HELIX", "ACAD_PROXY_ENTITY"),
}
_DASHED_LINETYPE = re.compile("center|centre|dash|dot|hidden|phantom", re.IGNORECASE)
# The whole name must match: CENTER_LINES is annotation, but CENTER_HOLE is not.
_ANNOTATION_NAME = re.compile(
    r"(sw|am)?((cent(er|re)|axis|axes|const(r|ruction)?|hidden|dim(ension)?|text|note|label"
    r"|anno(tation)?|hatch(ing)?|bend(ing)?|engrav(e|ing)|etch(ing)?|mark(ing)?|defpoint"
    r"|leader|tangent)s?(line|mark|symbol|layer|up|down)*s?)+"
)


class Stroke(NamedTuple):
    """One smooth piece of a curve.

    Attributes:
        points: [vertex] complex, in millimetres with y up.
        layer: The layer, which an entity on layer 0 inherits from its block reference.
        block: The name of the enclosing block, or "".
    """

    points: np.ndarray
    layer: str
    block: str = ""


class Label(NamedTuple):
    """A text or a dimension, in millimetres. `height` is 0 for a dimension."""

    position: complex
    height: float


@dataclasses.dataclass
class Linework:
    """The content of a drawing.

    Attributes:
        curves: Each entity's strokes, in order.
        labels: The texts and dimensions.
        dimension_factors: The factors by which dimensions scale the lengths that they show.
        omitted_counts: The number of entities that are left out, by description.
        layer_names: The layers that have curves, including those that are left out.
    """

    curves: list[list[Stroke]] = dataclasses.field(default_factory=list)
    labels: list[Label] = dataclasses.field(default_factory=list)
    dimension_factors: set[float] = dataclasses.field(default_factory=set)
    omitted_counts: collections.Counter[str] = dataclasses.field(
        default_factory=collections.Counter
    )
    layer_names: set[str] = dataclasses.field(default_factory=set)


class _Scope(NamedTuple):
    """What an entity inherits from the block references that enclose it."""

    matrix: np.ndarray
    layer: str = "0"
    linetype: str = "continuous"
    block: str = ""


def _is_annotation_name(name: str) -> bool:
    return bool(_ANNOTATION_NAME.fullmatch(re.sub(r"[\W\d_]", "", name.lower())))


def _count_entities(entities: Iterable[Any], counts: dict[str, float], depth: int = 0) -> float:
    """Returns the size of `entities` without expanding their blocks, whose `counts` are cached."""
    total = 0.0
    for entity in entities:
        kind = entity.dxftype()
        if kind == "INSERT" and (block := entity.block()) is not None:
            if block.name not in counts:
                counts[block.name] = np.inf  # the size of a block that contains itself
                if depth < _MAX_BLOCK_DEPTH:
                    counts[block.name] = _count_entities(block, counts, depth + 1)
            total += max(entity.mcount, 1) * (1 + counts[block.name])
        elif kind == "SPLINE":
            total += entity.control_point_count() or entity.fit_point_count()
        else:
            total += len(entity) if kind in ("LWPOLYLINE", "POLYLINE") else 1
    return total


class _Collector:
    """Accumulates the `linework` of entities, on the `layers` given or on all that are visible."""

    def __init__(self, document: Any, path: Path, layers: Sequence[str]) -> None:
        self.linework = Linework()
        self._path = path
        self._selected_layers = {name.casefold() for name in layers}
        self._layers = {layer.dxf.name.casefold(): layer for layer in document.layers}
        self._linetypes = {entry.dxf.name.casefold(): entry for entry in document.linetypes}
        self._vertex_count = 0

    def _is_layer_hidden(self, name: str) -> bool:
        layer = self._layers.get(name.casefold())
        return layer is not None and (layer.is_frozen() or layer.is_off() or not layer.dxf.plot)

    def _resolve_scope(self, entity: Any, parent: _Scope) -> _Scope:
        layer_name = parent.layer if entity.dxf.layer == "0" else entity.dxf.layer
        linetype = entity.dxf.linetype.casefold()
        if linetype == "byblock":
            linetype = parent.linetype
        elif linetype == "bylayer":
            layer = self._layers.get(layer_name.casefold())
            linetype = "continuous" if layer is None else layer.dxf.linetype.casefold()
        return parent._replace(layer=layer_name, linetype=linetype)

    def _explain_omission(self, scope: _Scope) -> str:
        """Returns why a curve in `scope` is not part of a contour, or "" if it may be."""
        if self._selected_layers:
            if scope.layer.casefold() not in self._selected_layers:
                return "on other layers"
        elif self._is_layer_hidden(scope.layer):
            return f"on the hidden layer {scope.layer}"
        elif _is_annotation_name(scope.layer):
            return f"on the annotation layer {scope.layer}"
        linetype = self._linetypes.get(scope.linetype)
        has_dashes = linetype is not None and len(linetype.simplified_line_pattern()) > 1
        return "dashed" if has_dashes or _DASHED_LINETYPE.search(scope.linetype) else ""

    def _add_label(self, entity: Any, scope: _Scope) -> None:
        height = 0.0
        if entity.dxftype() == "DIMENSION":
            position = entity.dxf.get("text_midpoint", entity.dxf.defpoint)
            self.linework.dimension_factors.add(abs(entity.override().get("dimlfac", 1.0)))
            self.linework.omitted_counts["dimensions"] += 1
        else:
            position = entity.dxf.insert
            height = entity.dxf.char_height if entity.dxftype() == "MTEXT" else entity.dxf.height
        x, y, _, _ = np.array([*position, 1]) @ scope.matrix
        scale = np.linalg.norm(scope.matrix[1, :3])
        self.linework.labels.append(Label(complex(x, y), float(height * scale)))

    def _add_curve(self, entity: Any, scope: _Scope) -> None:
        description = f"{entity.dxftype()} {entity.dxf.handle} on layer {scope.layer}"
        is_mesh = entity.dxftype() == "POLYLINE" and not (
            entity.is_2d_polyline or entity.is_3d_polyline
        )
        if is_mesh or entity.dxftype() in _UNREADABLE_TYPES:
            hint = "Explode it into lines and arcs, or leave its layer out with --layer"
            raise InputError(self._path, f"{description} is not a plane curve", hint)
        strokes = []
        for vertices in flatten_entity(entity, scope.matrix):
            self._vertex_count += len(vertices)
            if self._vertex_count > _MAX_VERTICES:
                reason = f"the curves need over {_MAX_VERTICES:,} vertices, which is the limit"
                raise InputError(self._path, reason, "Export one part alone, and check its unit")
            if not np.abs(vertices).max() < _MAX_COORDINATE_MM:
                reason = f"{description} has a coordinate that is not a finite length"
                raise InputError(self._path, reason, "Export the drawing again")
            points = convert_to_complex(vertices)
            if np.abs(np.diff(points)).sum() < _MIN_LENGTH_MM:
                continue
            if np.ptp(vertices[:, 2]) > _MAX_Z_RANGE_MM:
                reason = f"{description} is not parallel to the XY plane"
                raise InputError(self._path, reason, "Export the part's face as a 2D drawing")
            strokes.append(Stroke(points, scope.layer, scope.block))
        if strokes:
            self.linework.curves.append(strokes)

    def _add_block(self, insert: Any, scope: _Scope) -> None:
        name = insert.dxf.name
        layer = self._layers.get(scope.layer.casefold())
        if layer is not None and layer.is_frozen() and not self._selected_layers:
            self.linework.omitted_counts[f"on the hidden layer {scope.layer}"] += 1
            return
        block = insert.block()
        if block is None or block.block.is_xref or XClip(insert).has_clipping_path:
            if self._explain_omission(scope):
                return
            reason = f"block {name} on layer {scope.layer} is undefined, external or clipped"
            hint = "Bind and explode it, or leave its layer out with --layer"
            raise InputError(self._path, reason, hint)
        if "centermark" in name.casefold():
            self.linework.omitted_counts["centre marks"] += 1
            return
        self.add_entities(insert.attribs, scope)
        for instance in insert.multi_insert() if insert.mcount > 1 else [insert]:
            matrix = np.array(list(instance.matrix44().rows())) @ scope.matrix
            self.add_entities(block, scope._replace(matrix=matrix, block=name))

    def add_entities(self, entities: Iterable[Any], parent: _Scope) -> None:
        for entity in entities:
            kind = entity.dxftype()
            if not entity.dxf.is_supported("invisible") or entity.dxf.invisible:
                continue
            scope = self._resolve_scope(entity, parent)
            if kind == "INSERT":
                self._add_block(entity, scope)
            elif kind in _TEXT_TYPES or kind == "DIMENSION":
                if not self._is_layer_hidden(scope.layer):
                    self._add_label(entity, scope)
            elif kind in _CURVE_TYPES or kind in _UNREADABLE_TYPES:
                self.linework.layer_names.add(scope.layer)
                if omission := self._explain_omission(scope):
                    self.linework.omitted_counts[omission] += 1
                else:
                    self._add_curve(entity, scope)


def collect_linework(
    document: Any, path: Path, mm_per_unit: float, layers: Sequence[str]
) -> Linework:
    """Returns the linework of the model space or, if that is empty, of the only other layout."""
    layout = document.modelspace()
    if not len(layout):
        sheets = [s for s in document.layouts if any(e.dxftype() != "VIEWPORT" for e in s)]
        layout = sheets[0] if len(sheets) == 1 else layout
    if (count := _count_entities(layout, {})) > MAX_ENTITIES:
        reason = f"the drawing has {count:,.0f} entities, and the limit is {MAX_ENTITIES:,}"
        if count == np.inf:
            reason = f"a block contains itself, or blocks nest over {_MAX_BLOCK_DEPTH} deep"
        raise InputError(path, reason, "Export one part alone")
    collector = _Collector(document, path, layers)
    collector.add_entities(layout, _Scope(np.diag([mm_per_unit] * 3 + [1.0])))
    return collector.linework
