// The keyboard's pointer on the canvas.
import { canvas, moveView, updateCursor } from "./canvas_view.js";
import { clickCanvas, previewClick } from "./clicks.js";
import { state } from "./session.js";
import { finishTool } from "./toolbar.js";
import { convertToScene, convertToScreen } from "./viewport.js";

const STEP_PX = 10;
const MARGIN_PX = 20;
const DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
let position = null; // in the scene's pixels
let edgeIndex = -1;

// The view pans if that is needed to show `point`.
function moveCrosshair(point) {
  position = point;
  const size = [canvas.clientWidth, canvas.clientHeight];
  const screenPoint = convertToScreen(point);
  const visiblePoint = screenPoint.map((value, axis) => Math.min(Math.max(value, MARGIN_PX), size[axis] - MARGIN_PX));
  if (String(visiblePoint) !== String(screenPoint)) moveView(1, screenPoint, visiblePoint);
  updateCursor({ crosshair: point });
  previewClick(visiblePoint);
}

export function showCrosshair() {
  canvas.focus();
  if (!position) moveCrosshair(convertToScene([canvas.clientWidth / 2, canvas.clientHeight / 2]));
}

function hideCrosshair() {
  position = null;
  updateCursor({ crosshair: null, preview: null });
}

function stepEdge(step) {
  const pixels = state.canvas.edge_pixels;
  if (!pixels.length) return;
  edgeIndex = (Math.max(edgeIndex, step < 0 ? 0 : -1) + step + pixels.length) % pixels.length;
  moveCrosshair(pixels[edgeIndex]);
}

canvas.addEventListener("focus", () => canvas.matches(":focus-visible") && showCrosshair());
canvas.addEventListener("blur", hideCrosshair);
canvas.addEventListener("pointerdown", hideCrosshair);
canvas.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey) return;
  if (event.key === "Enter" && (event.shiftKey || !position)) {
    finishTool();
  } else if (event.key.toLowerCase() === "e") {
    stepEdge(event.shiftKey ? -1 : 1);
  } else if (position && event.key === "Enter") {
    if (!event.repeat) clickCanvas(convertToScreen(position), event.altKey);
  } else if (position && DIRECTIONS[event.key]) {
    const step = event.shiftKey ? 1 : STEP_PX;
    moveCrosshair(convertToScene(convertToScreen(position).map((value, axis) => value + step * DIRECTIONS[event.key][axis])));
  } else {
    return;
  }
  event.preventDefault();
});
