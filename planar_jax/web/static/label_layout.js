// Positions labels so that none overlaps another, and few cover an edge. Units are CSS pixels.
const CELL_SIZE = 6;
const RADIUS_STEP = 14;
const MAX_CLEAR_RADIUS = 150; // further than this, a label rather covers an ordinary edge
const MAX_RADIUS = 420;
const DIRECTION_COUNT = 16;
// What a cell holds. A label may cover what is below its search's threshold.
const EDGE = 1;
const FLAGGED_EDGE = 2;
const BOX = 3;

export class LabelLayout {
  #width;
  #height;
  #columnCount;
  #cells;

  constructor(width, height) {
    this.#width = width;
    this.#height = height;
    this.#columnCount = Math.floor(width / CELL_SIZE) + 1;
    this.#cells = new Uint8Array(this.#columnCount * (Math.floor(height / CELL_SIZE) + 1));
  }

  containsPoint([x, y]) {
    return x >= 0 && y >= 0 && x <= this.#width && y <= this.#height;
  }

  // Returns whether `callback` returns true for any cell of the box, and stops there.
  #visitCells({ x, y, width, height }, callback) {
    const [left, top] = [x, y].map((value) => Math.max(Math.floor(value / CELL_SIZE), 0));
    const right = Math.floor(Math.min(x + width, this.#width) / CELL_SIZE);
    const bottom = Math.floor(Math.min(y + height, this.#height) / CELL_SIZE);
    for (let row = top; row <= bottom; row++) {
      for (let column = left; column <= right; column++) {
        if (callback(row * this.#columnCount + column)) return true;
      }
    }
    return false;
  }

  addBox(box, level = BOX) {
    this.#visitCells(box, (index) => {
      this.#cells[index] = Math.max(this.#cells[index], level);
    });
  }

  addEdge(polyline, isFlagged) {
    polyline.forEach(([x, y], index) => {
      const [startX, startY] = polyline[Math.max(index - 1, 0)];
      const stepCount = Math.ceil(Math.min(Math.hypot(x - startX, y - startY), this.#width) / CELL_SIZE) || 1;
      for (let step = 1; step <= stepCount; step++) {
        const fraction = step / stepCount;
        const corner = { x: startX + (x - startX) * fraction - 3, y: startY + (y - startY) * fraction - 3 };
        this.addBox({ ...corner, width: 6, height: 6 }, isFlagged ? FLAGGED_EDGE : EDGE);
      }
    });
  }

  #findBox([anchorX, anchorY], width, height, threshold, maxRadius) {
    for (let radius = 0; radius <= maxRadius; radius += RADIUS_STEP) {
      for (let index = 0; index < (radius ? DIRECTION_COUNT : 1); index++) {
        const angle = 2 * Math.PI * (index / DIRECTION_COUNT - 0.25);
        const x = anchorX + radius * Math.cos(angle) - width / 2;
        const y = anchorY + radius * Math.sin(angle) - height / 2;
        const box = { x, y, width, height };
        const isInside = this.containsPoint([x, y]) && this.containsPoint([x + width, y + height]);
        if (isInside && !this.#visitCells(box, (cell) => this.#cells[cell] >= threshold)) return box;
      }
    }
    return null;
  }

  // Returns the free box nearest to `anchor`, or null. One that `isPinned` ignores edges: a part's
  // verdict must not move onto its neighbour.
  allocateBox(anchor, width, height, isPinned) {
    const box = this.#findBox(anchor, width, height, isPinned ? BOX : EDGE, MAX_CLEAR_RADIUS)
      ?? this.#findBox(anchor, width, height, FLAGGED_EDGE, MAX_RADIUS)
      ?? this.#findBox(anchor, width, height, BOX, MAX_RADIUS);
    if (box) this.addBox(box);
    return box;
  }
}
