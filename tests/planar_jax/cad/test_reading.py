"""Reading one part from a DXF file: what is read, what is left out, and what is refused."""

import collections
import math

import ezdxf
import numpy as np
import pytest
import shapely

from metrology_core.errors import InputError
from planar_jax.cad import reading
from planar_jax.cad.reading import read_drawing
from planar_jax.geometry.complex_points import convert_to_xy
from planar_jax.geometry.primitives import merge_pieces
from planar_jax.geometry.shapes import Circle, Curve, Line
from tests.helpers import SHARED_DATA_DIRECTORY

PLATE = [(0, 0), (60, 0), (60, 36), (0, 36)]
PLATE_AREAS = [60 * 36, 49 * math.pi, 16 * math.pi]


class Sheet:
    """A new drawing in millimetres."""

    def __init__(self, path):
        self.path = path
        self.document = ezdxf.new(units=4)
        self.document.linetypes.add("CHAIN", [2.0, 1.25, -0.25, 0.25, -0.25])
        self.space = self.document.modelspace()

    def add_lines(self, points, close=False, **attributes):
        for start, end in zip(points, [*points[1:], *points[: int(close)]], strict=False):
            self.space.add_line(start, end, attributes)

    def add_box(self, left, bottom, right, top, **attributes):
        corners = [(left, bottom), (right, bottom), (right, top), (left, top)]
        self.space.add_lwpolyline(corners, close=True, dxfattribs=attributes)

    def add_holes(self, **attributes):
        self.space.add_circle((15, 18), 7, attributes)
        self.space.add_circle((45, 23), 4, attributes)

    def add_plate(self, **attributes):
        self.add_lines(PLATE, close=True, **attributes)
        self.add_holes(**attributes)

    def add_text(self, x, y):
        self.space.add_text("BRACKET", height=2.5).set_placement((x, y))

    def read(self, **options):
        self.document.saveas(self.path)
        return read_drawing(self.path, **options)


@pytest.fixture
def sheet(tmp_path):
    return Sheet(tmp_path / "pièce 부품.dxf")


def assert_areas(drawing, expected):
    areas = [shapely.Polygon(convert_to_xy(contour.vertices)).area for contour in drawing.contours]
    assert areas == pytest.approx(expected, rel=1e-3, abs=0.01)


def get_shapes(contour):
    return merge_pieces(contour.pieces, 0.002, 0.05)


def test_the_part_is_seen_as_drawn_with_normals_out_of_the_material(sheet):
    sheet.add_plate()
    outer, _, hole = sheet.read().contours
    (circle,) = get_shapes(hole)
    assert circle == Circle(pytest.approx(45 - 23j), pytest.approx(8), dark_inside=False)
    for line in get_shapes(outer):
        assert line.compute_signed_distances(np.array([30 - 18j])) < 0
    assert shapely.LinearRing(convert_to_xy(outer.vertices)).is_ccw
    assert not shapely.LinearRing(convert_to_xy(hole.vertices)).is_ccw


@pytest.mark.parametrize("method", ["add_lwpolyline", "add_polyline2d"])
def test_bulges_become_arcs(sheet, method):
    slot = [(0, 0, 0), (14, 0, 1), (14, 6, 1e-13), (0, 6, 1)]
    getattr(sheet.space, method)(slot, format="xyb", close=True)
    drawing = sheet.read()
    assert_areas(drawing, [14 * 6 + 9 * math.pi])
    lengths = sorted(shape.length for shape in get_shapes(drawing.contours[0]))
    assert lengths == pytest.approx([3 * math.pi, 3 * math.pi, 14, 14])


def test_an_ellipse_and_a_periodic_spline_are_curves(sheet):
    corners = [(-30, -30, 0), (30, -30, 0), (30, 30, 0), (-30, 30, 0)]
    sheet.space.add_spline().set_closed(corners, degree=2)
    sheet.space.add_ellipse((0, 0), (6, 8), 0.5, 0, 6.28318)
    drawing = sheet.read()
    # Four parabolas between the sides' midpoints: each adds 2/3 of a corner to the diamond.
    assert_areas(drawing, [1800 + 4 * 450 * 2 / 3, 50 * math.pi])
    assert [type(shape) for c in drawing.contours for shape in get_shapes(c)] == [Curve, Curve]


def test_circles_are_recognised_in_splines_polygons_and_half_arcs(sheet):
    sheet.add_box(0, 0, 80, 20)
    sheet.space.add_circle((10, 10), 6).to_spline()
    angles = np.linspace(0, 2 * np.pi, 50, endpoint=False)
    sheet.add_lines(convert_to_xy(30 + 10j + 5 * np.exp(1j * angles)).round(4).tolist(), True)
    sheet.space.add_arc((50, 10), 4, 0, 180)
    sheet.space.add_arc((50, 10), 4, 180, 0)
    sheet.add_lines(convert_to_xy(70 + 10j + 3 * np.exp(2j * np.pi * np.arange(6) / 6)), True)
    *circles, hexagon = map(get_shapes, sheet.read().contours[1:])
    assert [circle.diameter for (circle,) in circles] == pytest.approx([12, 10, 8], abs=1e-3)
    assert all(circle.is_closed for (circle,) in circles)
    assert [type(shape) for shape in hexagon] == [Line] * 6


def test_nested_mirrored_scaled_and_arrayed_blocks_are_expanded(sheet):
    hole = sheet.document.blocks.new("HOLE", base_point=(1, 0))
    hole.add_circle((2, 0), 1)
    sheet.document.blocks.new("OUTER").add_blockref("HOLE", (2, 0), {"xscale": -2, "yscale": 2})
    sheet.add_box(0, 0, 60, 36)
    sheet.space.add_blockref("OUTER", (10, 10), {"rotation": 90}).grid((1, 2), (0, 15))
    sheet.space.add_blockref("HOLE", (40, 20), {"xscale": 5, "yscale": 2})
    sheet.space.add_circle((-30, 5), 1, {"extrusion": (0, 0, -1)})
    drawing = sheet.read()
    assert_areas(drawing, [2160, *np.pi * np.array([10, 4, 4, 1])])
    centres = {complex(np.round(get_shapes(c)[0].position, 1)) for c in drawing.contours[1:]}
    assert centres == {45 - 20j, 10 - 10j, 10 - 25j, 30 - 5j}


def test_gaps_overshoots_and_duplicates_leave_the_contour_unchanged(sheet):
    sheet.add_lines([(0, 0), (40, 0)])
    sheet.add_lines([(59.9, 0), (30, 0)])
    sheet.add_lines([(60, 0), (60, 36.1)])
    sheet.add_lines([(60.1, 36), (0, 36), (0, 0)])
    sheet.add_lines([(0, 0), (0, 20), (0, 36)])
    sheet.add_holes()
    sheet.space.add_arc((15, 18), 7, 30, 389.9)
    sheet.space.add_arc((45, 23), 4, 10, 100)
    drawing = sheet.read()
    assert_areas(drawing, PLATE_AREAS)
    assert drawing.size_mm == pytest.approx((60, 36))
    assert len(get_shapes(drawing.contours[0])) == 4
    assert drawing.closed_gaps_mm.max() == pytest.approx(math.hypot(0.1, 0.1))


def test_annotation_is_left_out_and_reported(sheet):
    sheet.add_plate()
    sheet.space.add_linear_dim((0, -10), (0, 0), (60, 0), override={"dimlfac": 1}).render()
    sheet.space.add_linear_dim((-9, 0), (0, 0), (0, 36), angle=90, override={"dimlfac": 1}).render()
    sheet.space.query("DIMENSION").last.explode()
    sheet.add_lines([(-5, 18), (65, 18)])
    sheet.add_lines([(0, 0), (60, 36)])
    sheet.add_lines([(30, 0), (30, 36)])
    sheet.space.add_arc((45, 23), 4.6, 0, 280)  # a thread
    sheet.space.add_circle((30, 8), 2, {"linetype": "CHAIN"})
    sheet.space.add_circle((30, 28), 2, {"layer": "Center Lines"})
    sheet.document.layers.add("spare").freeze()
    sheet.space.add_circle((50, 8), 2, {"layer": "spare"})
    sheet.add_box(70, 0, 100, 6)
    sheet.add_text(72, 2)
    sheet.add_text(25, 30)
    drawing = sheet.read()
    assert_areas(drawing, PLATE_AREAS)
    assert {"dimensions", "dashed", "on the hidden layer spare"} < set(drawing.omitted_counts)


def test_a_layer_that_only_resembles_annotation_is_read(sheet):
    sheet.add_lines(PLATE, close=True, layer="FRAME")
    sheet.add_holes(layer="FRAME")
    sheet.space.add_circle((30, 8), 2, {"layer": "CENTER_HOLE"})
    assert_areas(sheet.read(), [*PLATE_AREAS, 4 * math.pi])


def test_a_pitch_circle_is_left_out(sheet):
    for radius in (30, 20, 5):
        sheet.space.add_circle((0, 0), radius)
    for centre in ((20, 0), (-20, 0), (0, 20)):
        sheet.space.add_circle(centre, 2)
    assert_areas(sheet.read(), np.pi * np.array([900, 25, 4, 4, 4]))


@pytest.mark.parametrize("style", ["lines", "boxes", "detached", "double border", "paper", "named"])
def test_a_title_frame_is_left_out(sheet, style):
    sheet.add_plate()
    if style == "paper":
        sheet.add_box(-100, -100, 177, 90)
    elif style == "named":
        sheet.add_box(-50, -50, 150, 90, layer="BORDER")
    else:
        sheet.add_lines([(-50, -50), (150, -50), (150, 90), (-50, 90)], close=True)
        sheet.add_text(105, -45)
    if style == "detached":
        sheet.add_box(100, -48, 148, -20)
    elif style not in ("paper", "named"):
        sheet.space.add_circle((140, -30), 3)  # a logo
    if style in ("lines", "double border"):
        sheet.add_lines([(100, -50), (100, -20), (150, -20)])
        sheet.add_lines([(100, -40), (150, -40)])
    if style == "boxes":
        sheet.add_box(100, -50, 150, -20)
        sheet.add_box(100, -50, 150, -40)
    if style == "double border":
        sheet.add_box(-55, -55, 155, 95)
        sheet.add_lines([(50, 90), (50, 95)])
    drawing = sheet.read()
    assert_areas(drawing, PLATE_AREAS)
    assert drawing.omitted_counts["title frames"] == 1


def test_construction_lines_and_a_label_do_not_make_a_plate_a_frame(sheet):
    sheet.add_box(0, 0, 60, 36)
    sheet.space.add_circle((10, 18), 4)
    sheet.space.add_circle((40, 18), 7)
    sheet.add_lines([(10, 0), (10, 36)])
    sheet.add_text(2, 2)
    assert_areas(sheet.read(), PLATE_AREAS)


def test_a_side_view_is_recognised_by_the_thickness(sheet):
    sheet.add_plate()
    sheet.add_box(80, 0, 82, 36)
    assert_areas(sheet.read(thickness_mm=2), PLATE_AREAS)
    with pytest.raises(InputError, match="2 parts or views"):
        sheet.read(thickness_mm=3)


def test_layers_settle_which_part_is_meant(sheet):
    sheet.add_plate(layer="bracket")
    sheet.space.add_circle((100, 0), 10, {"layer": "disc"})
    with pytest.raises(InputError, match=r"2 parts.*60 x 36 mm.*bracket.*disc.*--layer"):
        sheet.read()
    assert_areas(sheet.read(layers=["Bracket"]), PLATE_AREAS)
    with pytest.raises(InputError, match=r"layer 'plate'.*bracket, disc"):
        sheet.read(layers=["plate"])


def test_a_rectangle_that_may_be_a_frame_is_refused(sheet):
    sheet.add_box(0, 0, 277, 190, layer="A")
    sheet.space.add_circle((100, 100), 10, {"layer": "B"})
    with pytest.raises(InputError, match="may be a frame or the part"):
        sheet.read()
    assert len(sheet.read(layers=["A", "B"]).contours) == 2
    assert len(sheet.read(layers=["B"]).contours) == 1


def test_a_frame_on_the_layer_of_a_solid_part_is_not_taken_for_a_plate(sheet):
    sheet.add_box(-50, -50, 150, 90)
    sheet.add_lines([(0, 0), (60, 0), (0, 36)], close=True)
    sheet.add_text(100, -40)
    with pytest.raises(InputError, match="may be a frame or the part"):
        sheet.read()


@pytest.mark.parametrize(
    ("polylines", "message"),
    [
        ([[(26, 5), (35, 5), (35, 12), (25, 12), (25, 5)]], r"open by 1 mm, from \(2[56], 5\)"),
        ([[(25, 5), (34, 5)], [(35, 6), (35, 12), (26, 12)], [(25, 11), (25, 6)]], "open by 1.41"),
        ([[(25, 0), (25, 8), (35, 8), (35, 0)]], "may be an edge"),  # an untrimmed notch
        ([[(25, 0), (25, -8), (35, -8), (35, 0)]], "may be an edge"),
        ([[(55, 0), (60, 4)]], "may be an edge"),  # an untrimmed chamfer
        ([[(25, 5), (35, 5), (35, 12)]], "may be an edge"),
        ([[(25, -2), (35, -2), (35, 5), (25, 5), (25, -2)]], "cross or touch"),
        ([[(25, 3), (35, 9), (35, 3), (25, 9), (25, 3)]], r"crosses itself at \(30, 6\)"),
        ([[(13, 17), (17, 17), (17, 19), (13, 19), (13, 17)]], "inside a hole"),
    ],
)
def test_a_doubtful_edge_is_refused_not_left_out(sheet, polylines, message):
    sheet.add_plate()
    for points in polylines:
        sheet.space.add_lwpolyline(points)
    with pytest.raises(InputError, match=message):
        sheet.read()


@pytest.mark.parametrize("end", [(0, 2), (0, 36)])
def test_a_hole_is_not_taken_for_the_part_when_the_outline_is_open(sheet, end):
    sheet.add_lines([*PLATE, end])
    sheet.space.add_circle((15, 18), 7)
    with pytest.raises(InputError, match=f"open by {end[1]} mm"):
        sheet.read()


@pytest.mark.parametrize(
    ("insunits", "unit", "scale"), [(1, "", 25.4), (5, "", 10), (0, "Inch", 25.4), (6, "0.5", 0.5)]
)
def test_units_are_converted(sheet, insunits, unit, scale):
    sheet.add_plate()
    sheet.document.units = insunits
    assert sheet.read(unit=unit).size_mm == pytest.approx((60 * scale, 36 * scale))


@pytest.mark.parametrize(("insunits", "message"), [(0, "no unit.*60 x 36"), (6, "60,000 mm long")])
def test_a_missing_or_implausible_unit_is_refused(sheet, insunits, message):
    sheet.add_plate()
    sheet.document.units = insunits
    with pytest.raises(InputError, match=f"{message}.*--drawing_unit"):
        sheet.read()


def test_a_file_without_a_header_has_no_unit(sheet):
    tags = "0 SECTION 2 ENTITIES 0 CIRCLE 8 0 10 0 20 0 40 0.5 0 ENDSEC 0 EOF"
    sheet.path.write_text("\n".join(tags.split()) + "\n")
    with pytest.raises(InputError, match="no unit"):
        read_drawing(sheet.path)
    assert read_drawing(sheet.path, "inch").size_mm == pytest.approx((25.4, 25.4), abs=0.002)


def test_a_scaled_view_is_refused(sheet):
    sheet.add_plate()
    sheet.space.add_linear_dim((0, -10), (0, 0), (60, 0), override={"dimlfac": 0.5}).render()
    with pytest.raises(InputError, match=r"0\.5 times"):
        sheet.read()
    assert sheet.read(unit="0.5").size_mm == pytest.approx((30, 18))


def test_geometry_that_is_not_a_plane_curve_is_refused(sheet):
    sheet.add_plate()
    sheet.space.add_line((0, 0, 0), (5, 5, 5), {"layer": "wire"})
    with pytest.raises(InputError, match="layer wire is not parallel"):
        sheet.read(layers=["0", "wire"])
    sheet.space.add_3dface([(0, 0), (1, 0), (1, 1)], {"layer": "mesh"})
    with pytest.raises(InputError, match=r"3DFACE.*not a plane curve"):
        sheet.read(layers=["0", "mesh"])


def test_limits_apply_before_blocks_are_expanded(sheet, monkeypatch):
    sheet.document.blocks.new("HOLE").add_circle((0, 0), 1)
    sheet.space.add_blockref("HOLE", (0, 0)).grid((1000, 1000), (3, 3))
    with pytest.raises(InputError, match="2,000,000 entities, and the limit is 50,000"):
        sheet.read()
    sheet.document.blocks["HOLE"].add_blockref("HOLE", (1, 1))
    with pytest.raises(InputError, match="contains itself"):
        sheet.read()
    monkeypatch.setattr(reading, "MAX_FILE_BYTES", 1000)
    with pytest.raises(InputError, match="the limit is 1,000"):
        sheet.read()


def test_binary_truncated_and_foreign_files(sheet):
    with pytest.raises(InputError, match="no closed contour"):
        sheet.read()
    sheet.add_plate()
    sheet.document.saveas(sheet.path, fmt="bin")
    assert_areas(read_drawing(sheet.path), PLATE_AREAS)
    sheet.read()
    text = sheet.path.read_bytes()
    for content in (text[: text.rindex(b"CIRCLE")], b"%PDF-1.7", b"AC1032\0\0"):
        sheet.path.write_bytes(content)
        with pytest.raises(InputError, match=r"Export it (again )?as DXF"):
            read_drawing(sheet.path)


@pytest.mark.shared_data
@pytest.mark.parametrize(
    ("name", "unit", "size_mm", "hole_count", "diameters"),
    [
        ("board", "", (118, 101.6), 4, {3.3: 4}),
        ("nema34", "", (152.4, 92.862), 9, {73.025: 1, 6.604: 4, 4.1: 4}),
        ("slipring", "", (31.75, 13.97), 2, {4.318: 1, 3.429: 1}),
        ("platform", "mm", (137.005, 82), 18, {3: 16}),
        ("spline", "mm", (27.919, 27.893), 1, {}),
        ("hub", "", (53.372, 30.836), 14, {12.7: 2, 3.658: 12}),
        ("drone", "mm", (150, 150), 29, {3.5: 3, 3.2: 12, 3.1: 4, 3: 1}),
    ],
)
def test_real_exports_match_their_reference_values(name, unit, size_mm, hole_count, diameters):
    drawing = read_drawing(SHARED_DATA_DIRECTORY / f"planar/drawings/{name}.dxf", unit)
    assert drawing.size_mm == pytest.approx(size_mm, abs=0.002)
    assert len(drawing.contours) - 1 == hole_count
    shapes = [shape for contour in drawing.contours for shape in get_shapes(contour)]
    circles = [shape for shape in shapes if isinstance(shape, Circle) and shape.is_closed]
    expected = sorted(collections.Counter(diameters).elements())
    assert sorted(circle.diameter for circle in circles) == pytest.approx(expected, abs=0.001)


def test_a_central_bore_that_fails_to_close_is_not_taken_for_a_thread(sheet):
    sheet.add_box(0, 0, 60, 36)
    sheet.space.add_arc((30, 18), 4, 0, 340)
    with pytest.raises(InputError, match=r"open by 1\.39 mm"):
        sheet.read()


def test_a_triangular_hole_on_a_centre_line_is_not_taken_for_an_arrowhead(sheet):
    sheet.add_box(0, 0, 60, 36)
    sheet.add_lines([(40, 17), (45, 18), (40, 19)], close=True)
    sheet.add_lines([(-5, 18), (65, 18)])
    assert_areas(sheet.read(), [60 * 36, 5])


def test_a_closed_spline_of_fit_points_is_periodic(sheet):
    points = 10 * np.exp(2j * np.pi * np.arange(16) / 16)
    sheet.space.add_spline(convert_to_xy(points)).closed = True
    assert_areas(sheet.read(), [100 * np.pi])
