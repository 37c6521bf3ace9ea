// Draws one state's scene: the photo, then what passes, and on top of that what does not.
import { drawDeviation } from "./deviation.js";
import { getElement } from "./dom.js";
import { drawLabels } from "./labels.js";
import { buildPath, drawDots, drawPolylines, drawRing } from "./painting.js";
import { selectedFeatureId } from "./selection.js";
import { photoImage, state } from "./session.js";
import { getSeverity, getVerdictStyle } from "./verdicts.js";
import { convertToScreen, viewport } from "./viewport.js";

const DEFECT_RING_RADIUS = 20;
const OUTLINE_STYLE = { colour: "#7d8ba1", width: 1 };

function drawBackground(context) {
  const { objects, valid_region } = state.canvas;
  if (state.view.photo_id === null && objects.length) {
    context.fillStyle = "#fff";
    context.fillRect(0, 0, context.canvas.clientWidth, context.canvas.clientHeight);
    context.fillStyle = "#dde2e8";
    context.fill(buildPath(objects[0].edges), "evenodd");
  }
  if (!photoImage) return;
  const { scale, x, y } = viewport;
  const rectangle = [x, y, photoImage.naturalWidth * scale, photoImage.naturalHeight * scale];
  context.imageSmoothingEnabled = scale < 3;
  context.drawImage(photoImage, ...rectangle);
  if (valid_region.length) {
    const path = buildPath(valid_region);
    path.rect(...rectangle);
    context.fillStyle = "#7a4a0066";
    context.fill(path, "evenodd");
  }
}

function drawMark(context, mark) {
  const style = getVerdictStyle(mark.verdict);
  if (mark.draws_edges) drawPolylines(context, mark.edges, style);
  drawPolylines(context, mark.dimensions, { ...style, width: Math.min(style.width, 2) });
  drawDots(context, mark.dots, "#ff00ff", 3);
}

function drawDefect(context, layout, { anchor, dots, verdict }) {
  const style = getVerdictStyle(verdict);
  const [x, y] = convertToScreen(anchor).map((value) => value - DEFECT_RING_RADIUS);
  drawDots(context, dots, style.colour, 3);
  drawRing(context, anchor, { ...style, width: 2.5 }, DEFECT_RING_RADIUS);
  layout.addBox({ x, y, width: 2 * DEFECT_RING_RADIUS, height: 2 * DEFECT_RING_RADIUS });
}

// Returns the labels that were drawn in `layout`.
export function drawScene(context, layout) {
  const { objects, features, unattached, datums, deviation, defect } = state.canvas;
  // Among several objects, each is outlined by its verdict, and passing features are left out.
  const showsVerdicts = objects.length > 1 || (state.photo_url && !state.is_part_measured);
  const showsPassing = !showsVerdicts && getElement("show-passing").checked;
  const addEdges = (edges, verdict) => {
    for (const edge of edges) layout.addEdge(edge.map(convertToScreen), getSeverity(verdict) > 0);
  };
  const marks = [...features, ...unattached]
    .map((mark) => ({ ...mark, isSelected: mark.id === selectedFeatureId }))
    .filter((mark) => showsPassing || !mark.id || mark.isSelected || getSeverity(mark.verdict))
    .sort((first, second) => getSeverity(first.verdict) - getSeverity(second.verdict));
  drawBackground(context);
  for (const { edges } of datums) drawPolylines(context, edges, { colour: "#9a6ff088", width: 7 });
  for (const { edges, dimensions, isSelected } of marks) {
    if (isSelected) drawPolylines(context, [...edges, ...dimensions], { colour: "#4da3ff88", width: 11 });
  }
  if (!showsVerdicts) for (const { edges } of objects) drawPolylines(context, edges, OUTLINE_STYLE);
  for (const mark of marks) if (!getSeverity(mark.verdict)) drawMark(context, mark);
  if (deviation) addEdges(drawDeviation(context, deviation).map((tip) => [tip]), "fail");
  if (defect) drawDefect(context, layout, defect);
  for (const { edges, verdict } of objects) {
    if (showsVerdicts) drawPolylines(context, edges, getVerdictStyle(verdict));
    addEdges(edges, showsVerdicts ? verdict : "");
  }
  for (const mark of marks) {
    if (getSeverity(mark.verdict)) drawMark(context, mark);
    addEdges(mark.edges, mark.verdict);
  }
  return drawLabels(context, layout, [
    ...(defect ? [defect] : []),
    ...(showsVerdicts ? objects : []),
    ...datums.map((datum) => ({ ...datum, isDatum: true })),
    ...marks,
  ]);
}
