// What a click on the canvas does, whether it comes from a pointer or from the crosshair.
import { labels, updateCursor } from "./canvas_view.js";
import { focusFeature } from "./feature_list.js";
import { selectFeature } from "./selection.js";
import { changeView, enqueueTask, postRequest, runCommand, state } from "./session.js";
import { computeBounds, convertToScene, viewport } from "./viewport.js";

const SNAP_RADIUS_PX = 12; // on the screen
let latestClick = null;
let isPreviewInFlight = false;

function buildClick(screenPoint, isFree) {
  const [x, y] = convertToScene(screenPoint);
  return { x, y, radius_px: isFree ? 0 : SNAP_RADIUS_PX / viewport.scale };
}

function selectAt([screenX, screenY], { x, y }) {
  const label = labels.find(({ box }) =>
    screenX >= box.x && screenX <= box.x + box.width && screenY >= box.y && screenY <= box.y + box.height);
  if (label?.mark.id) return focusFeature(label.mark.id);
  selectFeature(null);
  const distanceTo = ({ anchor = [x, y] }) => Math.hypot(anchor[0] - x, anchor[1] - y);
  const [nearestObject] = state.canvas.objects
    .filter(({ edges }) => {
      const { left, top, right, bottom } = computeBounds(edges.flat());
      return x >= left && x <= right && y >= top && y <= bottom;
    })
    .sort((first, second) => distanceTo(first) - distanceTo(second));
  const index = label?.mark.index ?? nearestObject?.index ?? state.part_index;
  if (index !== state.part_index) changeView({ part_index: index });
}

export function clickCanvas(screenPoint, isFree) {
  const click = buildClick(screenPoint, isFree);
  const clickedUrl = state?.photo_url;
  enqueueTask(() => {
    if (!state?.canvas.is_measurable || state.photo_url !== clickedUrl) return;
    return state.view.tool ? runCommand("add_click", { click }) : selectAt(screenPoint, click);
  });
}

// Shows what a click would select. While a request is in flight, only the latest point is kept.
export async function previewClick(screenPoint, isFree) {
  latestClick = screenPoint && state?.view.tool ? buildClick(screenPoint, isFree) : null;
  if (!latestClick) return updateCursor({ preview: null });
  if (isPreviewInFlight) return;
  isPreviewInFlight = true;
  let click;
  while (latestClick && latestClick !== click) {
    click = latestClick;
    const { view } = state;
    const reply = await postRequest("preview_click", { view, click });
    updateCursor({ preview: latestClick && view === state.view && !reply.error ? reply : null });
  }
  isPreviewInFlight = false;
}
