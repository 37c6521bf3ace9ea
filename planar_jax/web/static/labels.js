// Draws the marks' labels with their leader lines. Failures get their positions first.
import { strokePath } from "./painting.js";
import { getSeverity, getVerdictStyle, prependSymbol } from "./verdicts.js";
import { convertToScreen } from "./viewport.js";

const LABEL_HEIGHT = 20;
const PADDING = 5;
const MAX_LABEL_COUNT = 120;
const MAX_TEXT_LENGTH = 48;
const FONT = "600 12px system-ui, sans-serif";
const DATUM_STYLE = { colour: "#6f42c1", textColour: "#6f42c1" };

const getStyle = (mark) => (mark.isDatum ? DATUM_STYLE : getVerdictStyle(mark.verdict));
const getPriority = (mark) => 2 * getSeverity(mark.verdict) + Boolean(mark.isDatum || mark.isSelected);

function formatText({ verdict, label }) {
  const text = label.length > MAX_TEXT_LENGTH ? `${label.slice(0, 30)}…${label.slice(-14)}` : label;
  return prependSymbol(verdict, text);
}

function drawLeader(context, { mark, anchor, box }) {
  const path = new Path2D();
  path.arc(...anchor, 1.5, 0, 2 * Math.PI);
  path.moveTo(...anchor);
  path.lineTo(
    Math.min(Math.max(anchor[0], box.x), box.x + box.width),
    Math.min(Math.max(anchor[1], box.y), box.y + box.height),
  );
  strokePath(context, path, { colour: getStyle(mark).colour, width: 1, dash: [3, 2] });
}

function drawBox(context, { mark, text, box }) {
  const { colour, textColour } = getStyle(mark);
  const isFilled = mark.isDatum || getSeverity(mark.verdict) > 0;
  const path = new Path2D();
  path.roundRect(box.x, box.y, box.width, box.height, mark.isDatum ? 0 : 4);
  context.fillStyle = isFilled ? textColour : "#fff";
  context.fill(path);
  strokePath(context, path, mark.isSelected ? { colour: "#1560ae", width: 3 } : { colour, width: 1 });
  context.fillStyle = isFilled ? "#fff" : textColour;
  context.fillText(text, box.x + PADDING, box.y + 14);
}

// Returns the labels that were drawn, each with its `mark` and its `box` on the screen.
export function drawLabels(context, layout, marks) {
  context.font = FONT;
  const labels = marks
    .map((mark) => ({ mark, text: formatText(mark), anchor: convertToScreen(mark.anchor) }))
    .filter(({ anchor }) => layout.containsPoint(anchor))
    .sort((first, second) => getPriority(second.mark) - getPriority(first.mark))
    .slice(0, MAX_LABEL_COUNT)
    .map((label) => {
      const width = context.measureText(label.text).width + 2 * PADDING;
      return { ...label, box: layout.allocateBox(label.anchor, width, LABEL_HEIGHT, label.mark.is_pinned) };
    })
    .filter(({ box }) => box);
  for (const label of labels) drawLeader(context, label);
  for (const label of labels) drawBox(context, label);
  return labels;
}
