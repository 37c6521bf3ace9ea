// Canvas primitives. Points are in the scene's pixels, and sizes in CSS pixels.
import { convertToScreen } from "./viewport.js";

export function buildPath(polylines) {
  const path = new Path2D();
  for (const polyline of polylines) {
    polyline.forEach((point, index) => path[index ? "lineTo" : "moveTo"](...convertToScreen(point)));
  }
  return path;
}

export function strokePath(context, path, { colour, width, dash = [] }) {
  context.strokeStyle = colour;
  context.lineWidth = width;
  context.setLineDash(dash);
  context.stroke(path);
  context.setLineDash([]);
}

export const drawPolylines = (context, polylines, style) => strokePath(context, buildPath(polylines), style);

export function drawDots(context, points, colour, size) {
  context.fillStyle = colour;
  for (const [x, y] of points.map(convertToScreen)) context.fillRect(x - size / 2, y - size / 2, size, size);
}

export function drawCrosses(context, points, style, radius) {
  const path = new Path2D();
  for (const [x, y] of points.map(convertToScreen)) {
    path.moveTo(x - radius, y);
    path.lineTo(x + radius, y);
    path.moveTo(x, y - radius);
    path.lineTo(x, y + radius);
  }
  strokePath(context, path, style);
}

export function drawRing(context, point, style, radius) {
  const path = new Path2D();
  path.arc(...convertToScreen(point), radius, 0, 2 * Math.PI);
  strokePath(context, path, style);
}
