// The keys that work anywhere on the page. The Keys dialog lists them.
import { getElement } from "./dom.js";
import { showCrosshair } from "./crosshair.js";
import { getField } from "./fields.js";
import { openNextFlaggedPhoto, stepPhoto } from "./photo_list.js";
import { savePlan, stepHistory } from "./saving.js";
import { selectFeature } from "./selection.js";
import { state } from "./session.js";
import { cancelTool } from "./toolbar.js";

const clickButton = (id) => () => getElement(id).click();
const GLOBAL_ACTIONS = {
  PageUp: () => stepPhoto(-1),
  PageDown: () => stepPhoto(1),
  Escape: () => {
    selectFeature(null);
    cancelTool();
  },
};
// Within a box, these keys type or move the caret.
const OUTSIDE_BOX_ACTIONS = {
  ArrowLeft: () => stepPhoto(-1),
  ArrowRight: () => stepPhoto(1),
  n: openNextFlaggedPhoto,
  c: showCrosshair,
  f: clickButton("fit-part"),
  "+": clickButton("zoom-in"),
  "=": clickButton("zoom-in"),
  "-": clickButton("zoom-out"),
  "?": clickButton("show-keys"),
};

function findAction(event) {
  const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
  if (event.ctrlKey || event.metaKey) {
    if (key === "s") return () => savePlan();
    if (getField(event.target)?.isDirty) return null; // the browser undoes the typing
    if (key === "z") return () => stepHistory(event.shiftKey ? "redo" : "undo");
    return key === "y" ? () => stepHistory("redo") : null;
  }
  const isInBox = event.target.matches("input:not([type=checkbox]), select");
  return GLOBAL_ACTIONS[key] ?? (isInBox ? null : OUTSIDE_BOX_ACTIONS[key]);
}

addEventListener("keydown", (event) => {
  if (!state || event.defaultPrevented || event.altKey || document.querySelector("dialog[open]")) return;
  const action = findAction(event);
  if (!action) return;
  event.preventDefault();
  action();
});
