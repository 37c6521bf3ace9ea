// Draws each edge point's deviation from the profile, magnified, between the tolerance's limits.
import { getElement } from "./dom.js";
import { drawDots, drawPolylines } from "./painting.js";
import { getVerdictStyle } from "./verdicts.js";
import { computeBounds, viewport } from "./viewport.js";

const MAX_AUTO_LIMIT_PX = 30; // on the screen
const MAX_AUTO_LIMIT_FRACTION = 0.04; // of the part's diagonal
const MAX_DRAWN_RATIO = 3; // to the limit; a chip's whiskers would otherwise cross the photo
const LIMIT_DOT_SPACING_PX = 5;
const MAGNIFICATIONS = [1, 10, 100, 1000].flatMap((power) => [power, 2 * power, 5 * power]);

function getMagnification({ limit_px, pixels }) {
  const select = getElement("magnification");
  const { left, top, right, bottom } = computeBounds(pixels);
  const partSize = Math.hypot(right - left, bottom - top);
  const maximum = Math.min(MAX_AUTO_LIMIT_PX / viewport.scale, MAX_AUTO_LIMIT_FRACTION * partSize) / limit_px;
  const automatic = MAGNIFICATIONS.findLast((value) => value <= maximum) ?? 1;
  const label = `×${automatic}, auto`;
  if (select.options[0].text !== label) select.options[0].text = label;
  return select.value === "auto" ? automatic : Number(select.value);
}

function getColourKey(ratio, hasTolerance) {
  if (Math.abs(ratio) > 1) return "fail";
  if (!hasTolerance) return "";
  return Math.abs(ratio) > 0.5 ? "cannot tell" : "pass";
}

// Returns the drawn tips of the deviations beyond the limit, which labels must not cover.
export function drawDeviation(context, deviation) {
  const magnification = getMagnification(deviation);
  getElement("legend-keys").hidden = !magnification || !deviation.has_tolerance;
  if (!magnification) return [];
  const { pixels, vectors, ratios } = deviation;
  const displace = (index, ratio) => pixels[index].map((value, axis) => value + vectors[index][axis] * ratio);
  const computeTip = (index) => {
    const size = Math.abs(ratios[index]);
    return displace(index, Math.sign(ratios[index]) * Math.max(size, Math.min(size, MAX_DRAWN_RATIO) * magnification));
  };
  const indices = [...ratios.keys()];
  if (deviation.has_tolerance) {
    const stride = Math.ceil(LIMIT_DOT_SPACING_PX / viewport.scale);
    const limits = indices
      .filter((index) => index % stride === 0)
      .flatMap((index) => [displace(index, magnification), displace(index, -magnification)]);
    drawDots(context, limits, "#7d8ba1", 1.8);
  }
  const groups = Object.groupBy(indices, (index) => getColourKey(ratios[index], deviation.has_tolerance));
  for (const key of ["", "pass", "cannot tell", "fail"]) {
    const { colour } = getVerdictStyle(key);
    const whiskers = (groups[key] ?? []).map((index) => [pixels[index], computeTip(index)]);
    drawPolylines(context, whiskers, { colour, width: key === "fail" ? 2 : 1 });
    drawDots(context, whiskers.map(([, tip]) => tip), colour, key === "fail" ? 3 : 2);
  }
  return (groups.fail ?? []).map(computeTip);
}
