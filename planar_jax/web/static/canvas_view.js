// Owns the canvas: when it is drawn, and which region of the scene it shows.
import { getElement, setOptionalText } from "./dom.js";
import { LabelLayout } from "./label_layout.js";
import { drawCrosses, drawPolylines } from "./painting.js";
import { drawScene } from "./scene_painter.js";
import { addSelectionListener } from "./selection.js";
import { addStateListener, photoImage, state } from "./session.js";
import { computeBounds, fitViewport, transformViewport } from "./viewport.js";

const PART_FRACTION = 0.8; // of the canvas; the rest is for labels
const ZOOM_FACTOR = 1.6;
const TARGET_STYLE = { colour: "#ff00ff", width: 2.5 };

export const canvas = getElement("canvas");
export let labels = [];
const context = canvas.getContext("2d");
const cursor = { preview: null, crosshair: null };
let fitMode = "part"; // or "photo", or null after the user has zoomed or panned
let isDrawRequested = false;

function drawCanvas() {
  isDrawRequested = false;
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = canvas.clientHeight * devicePixelRatio;
  context.scale(devicePixelRatio, devicePixelRatio);
  labels = drawScene(context, new LabelLayout(canvas.clientWidth, canvas.clientHeight));
  for (const { edges, crosses } of [...state.canvas.selections, cursor.preview].filter(Boolean)) {
    drawPolylines(context, edges, TARGET_STYLE);
    drawCrosses(context, crosses, TARGET_STYLE, 8);
  }
  if (cursor.crosshair) {
    drawCrosses(context, [cursor.crosshair], { colour: "#fff", width: 5 }, 17);
    drawCrosses(context, [cursor.crosshair], { colour: "#000", width: 1.5 }, 16);
  }
}

function requestDraw() {
  if (isDrawRequested || !state) return;
  isDrawRequested = true;
  requestAnimationFrame(drawCanvas);
}

export function updateCursor(changes) {
  Object.assign(cursor, changes);
  requestDraw();
}

function fitScene(mode) {
  fitMode = mode;
  const outlinePoints = state?.canvas.objects.flatMap(({ edges }) => edges.flat()) ?? [];
  if (outlinePoints.length && (mode === "part" || !photoImage)) {
    fitViewport(canvas, outlinePoints, PART_FRACTION);
  } else if (photoImage) {
    fitViewport(canvas, [[-0.5, -0.5], [photoImage.naturalWidth - 0.5, photoImage.naturalHeight - 0.5]], 1);
  }
  requestDraw();
}

export function moveView(factor, from = [canvas.clientWidth / 2, canvas.clientHeight / 2], to = from) {
  transformViewport(factor, from, to);
  fitMode = null;
  requestDraw();
}

// The nominal part has no URL, so its extent shows when it has been replaced.
function identifyScene(shownState) {
  if (shownState?.photo_url) return `${shownState.photo_url} ${shownState.canvas.is_measurable}`;
  return JSON.stringify(shownState?.canvas.objects.map(({ edges }) => computeBounds(edges.flat())));
}

function formatStageMessage() {
  if (state.is_thickness_missing && state.photo_url) {
    return "Type the part's thickness to measure it. 0 suits a print or a foil.";
  }
  const isEmpty = !state.photo_url && !state.plan;
  return state.photo_error || (isEmpty ? "Open photos or drop them here, or load a drawing." : "");
}

addStateListener((previousState) => {
  cursor.preview = null;
  canvas.classList.toggle("has-tool", Boolean(state.view.tool));
  getElement("legend").hidden = !state.canvas.deviation;
  setOptionalText(getElement("stage-message"), formatStageMessage());
  if (identifyScene(state) !== identifyScene(previousState)) fitScene(fitMode ?? "part");
  requestDraw();
});
addSelectionListener(requestDraw);
// A zoomed view keeps its centre, and scales with the canvas.
let previousSize = [0, 0];
new ResizeObserver(() => {
  const size = [canvas.clientWidth, canvas.clientHeight];
  if (fitMode) {
    fitScene(fitMode);
  } else {
    const halve = (values) => values.map((value) => value / 2);
    moveView(Math.min(...size) / Math.min(...previousSize) || 1, halve(previousSize), halve(size));
  }
  previousSize = size;
}).observe(canvas);
getElement("zoom-in").onclick = () => moveView(ZOOM_FACTOR);
getElement("zoom-out").onclick = () => moveView(1 / ZOOM_FACTOR);
getElement("fit-part").onclick = () => fitScene("part");
getElement("fit-photo").onclick = () => fitScene("photo");
getElement("magnification").onchange = requestDraw;
getElement("show-passing").onchange = requestDraw;
