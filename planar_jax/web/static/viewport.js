// The map between the scene's pixels and the canvas. The first pixel's centre is (0, 0).
const MIN_SCALE = 0.005;
const MAX_SCALE = 64;

export const viewport = { scale: 1, x: 0, y: 0 };

export function convertToScreen([x, y]) {
  return [viewport.x + (x + 0.5) * viewport.scale, viewport.y + (y + 0.5) * viewport.scale];
}

export function convertToScene([x, y]) {
  return [(x - viewport.x) / viewport.scale - 0.5, (y - viewport.y) / viewport.scale - 0.5];
}

export function computeBounds(points) {
  const bounds = { left: Infinity, top: Infinity, right: -Infinity, bottom: -Infinity };
  for (const [x, y] of points) {
    bounds.left = Math.min(bounds.left, x);
    bounds.top = Math.min(bounds.top, y);
    bounds.right = Math.max(bounds.right, x);
    bounds.bottom = Math.max(bounds.bottom, y);
  }
  return bounds;
}

// Centres `points` on the canvas, where they span `fraction` of its width or height.
export function fitViewport({ clientWidth, clientHeight }, points, fraction) {
  const { left, top, right, bottom } = computeBounds(points);
  const scale = fraction * Math.min(clientWidth / (right - left), clientHeight / (bottom - top));
  viewport.scale = Math.min(Math.max(scale, MIN_SCALE), MAX_SCALE);
  viewport.x = (clientWidth - (left + right + 1) * viewport.scale) / 2;
  viewport.y = (clientHeight - (top + bottom + 1) * viewport.scale) / 2;
}

// Scales by `factor` about the screen point `from`, which moves to `to`.
export function transformViewport(factor, from, to = from) {
  const ratio = Math.min(Math.max(viewport.scale * factor, MIN_SCALE), MAX_SCALE) / viewport.scale;
  viewport.scale *= ratio;
  viewport.x = to[0] + (viewport.x - from[0]) * ratio;
  viewport.y = to[1] + (viewport.y - from[1]) * ratio;
}
