// Mouse and touch on the canvas: a tap clicks, a drag pans, and a wheel or a pinch zooms.
import { canvas, moveView } from "./canvas_view.js";
import { clickCanvas, previewClick } from "./clicks.js";
import { state } from "./session.js";

const DRAG_THRESHOLD_PX = { mouse: 4, touch: 10 };
const pointsById = new Map();
let isDragging = false;

const getPoint = (event) => [event.offsetX, event.offsetY];
const measureDistance = ([x1, y1], [x2, y2]) => Math.hypot(x2 - x1, y2 - y1);

function measureGesture() {
  const [first, second = first] = pointsById.values();
  return { centre: first.map((value, axis) => (value + second[axis]) / 2), span: measureDistance(first, second) || 1 };
}

canvas.onpointerdown = (event) => {
  isDragging = pointsById.size > 0 || event.button !== 0;
  pointsById.set(event.pointerId, getPoint(event));
  canvas.setPointerCapture(event.pointerId);
};
canvas.onpointermove = (event) => {
  const previousPoint = pointsById.get(event.pointerId);
  if (!previousPoint) {
    if (state?.view.tool) previewClick(getPoint(event), event.altKey);
    return;
  }
  const threshold = DRAG_THRESHOLD_PX[event.pointerType] ?? DRAG_THRESHOLD_PX.touch;
  isDragging ||= measureDistance(previousPoint, getPoint(event)) > threshold;
  if (!isDragging) return;
  const before = measureGesture();
  pointsById.set(event.pointerId, getPoint(event));
  const after = measureGesture();
  moveView(after.span / before.span, before.centre, after.centre);
};
canvas.onpointerup = canvas.onpointercancel = (event) => pointsById.delete(event.pointerId);
// A double click adds one feature, not two.
let lastClick = null;
canvas.onclick = (event) => {
  const isRepeated = event.detail > 1 && lastClick && measureDistance(lastClick, getPoint(event)) < 3;
  lastClick = getPoint(event);
  if (!isDragging && !isRepeated) clickCanvas(lastClick, event.altKey);
};
canvas.onpointerleave = () => previewClick(null);
canvas.addEventListener("wheel", (event) => {
  event.preventDefault();
  // A touchpad sends many small steps, and a wheel a few large ones.
  const steps = event.deltaMode ? Math.sign(event.deltaY) : Math.max(Math.min(event.deltaY / 60, 1), -1);
  moveView(1.25 ** -steps, getPoint(event));
}, { passive: false });
