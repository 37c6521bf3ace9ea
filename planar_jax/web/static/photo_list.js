// The nominal part and the open photos, each with its verdict.
import { createElement, getElement, renderList, setText } from "./dom.js";
import { showMessage } from "./messages.js";
import { addPollListener, enqueueTask, runCommand, state } from "./session.js";
import { getSeverity, prependSymbol } from "./verdicts.js";

const NOMINAL_ENTRY = { id: null, name: "Nominal part", verdict: "", description: "" };
const list = getElement("photos");
let request = null; // the latest photo that the user has chosen, until it is shown

const listEntries = () => [...(state.plan ? [NOMINAL_ENTRY] : []), ...state.photos];
const getSelectedId = () => (request ? request.photoId : state.view.photo_id);

// A held key chooses photos faster than they are gauged, so superseded requests are skipped.
export function openPhoto(photoId) {
  const ownRequest = request = { photoId };
  renderPhotos();
  return enqueueTask(async () => {
    if (request !== ownRequest) return;
    await runCommand("get_state", {}, { photo_id: photoId, part_index: null, clicks: [], unattached: [] });
    if (request === ownRequest) request = null;
    renderPhotos();
  });
}

export function stepPhoto(step) {
  const entries = listEntries();
  const index = entries.findIndex(({ id }) => id === getSelectedId());
  const entry = entries[Math.min(Math.max(index + step, 0), entries.length - 1)];
  if (entry && entry.id !== getSelectedId()) openPhoto(entry.id);
}

// A photo that is still to be gauged may fail, so it is never skipped.
export function openNextFlaggedPhoto() {
  const flagged = state.photos.filter(({ verdict }) => verdict === undefined || getSeverity(verdict));
  const photo = flagged.find(({ id }) => id > (getSelectedId() ?? -1)) ?? flagged[0];
  if (photo) openPhoto(photo.id);
  else showMessage("No photo fails or is in doubt.");
}

function createItem({ id }) {
  const properties = { id: `photo-${id}`, role: "option", onclick: () => openPhoto(id) };
  return createElement("li", properties, createElement("span"), createElement("small"));
}

function updateItem(item, { id, name, verdict, description }) {
  const status = verdict === undefined ? "gauging…" : prependSymbol(verdict, description);
  setText(item.firstChild, name);
  setText(item.lastChild, status);
  item.dataset.verdict = verdict ?? "";
  item.title = `${name}\n${status}`;
  item.ariaSelected = id === getSelectedId();
}

function formatCounts() {
  const groups = Object.groupBy(state.photos, ({ verdict }) => verdict ?? "to gauge");
  const counts = ["fail", "cannot tell", "pass", "to gauge"]
    .filter((key) => state.plan && groups[key])
    .map((key) => `${groups[key].length} ${key}`);
  return counts.join(", ") || `${state.photos.length} photo${state.photos.length === 1 ? "" : "s"}`;
}

function scrollToSelection() {
  list.querySelector('[aria-selected="true"]')?.scrollIntoView({ block: "nearest", inline: "nearest" });
}

function renderPhotos() {
  renderList(list, listEntries(), ({ id }) => id, createItem, updateItem);
  setText(getElement("photo-counts"), formatCounts());
  const selectedItem = getElement(`photo-${getSelectedId()}`);
  if (selectedItem && list.getAttribute("aria-activedescendant") !== selectedItem.id) {
    list.setAttribute("aria-activedescendant", selectedItem.id);
    scrollToSelection();
  }
}

list.addEventListener("keydown", (event) => {
  const step = { ArrowUp: -1, ArrowDown: 1, Home: -Infinity, End: Infinity }[event.key];
  if (!step) return;
  event.preventDefault();
  stepPhoto(step);
});
addPollListener(renderPhotos);
new ResizeObserver(scrollToSelection).observe(list);
