// One card for each feature, keyed by the feature's id.
import { addSingleClickListener, getElement, renderList, setOptionalText } from "./dom.js";
import { bindFields, renderFields } from "./fields.js";
import { addSelectionListener, selectFeature, selectedFeatureId } from "./selection.js";
import { addStateListener, sendCommand, state } from "./session.js";
import { renderReading } from "./verdicts.js";

const list = getElement("features");
const findCard = (featureId) => [...list.children].find((card) => card.dataset.key === featureId);

export function focusFeature(featureId) {
  findCard(featureId)?.focus();
}

async function deleteFeature(card, featureId) {
  const neighbour = card.nextElementSibling ?? card.previousElementSibling;
  await sendCommand("delete_feature", { feature_id: featureId });
  // The card gets the focus and not its button, which a repeated Enter would press.
  if (document.activeElement === document.body) neighbour?.focus({ preventScroll: true });
}

function createCard({ id }) {
  const card = getElement("feature-template").content.firstElementChild.cloneNode(true);
  bindFields(card, "edit_feature", { feature_id: id });
  card.addEventListener("focusin", () => selectFeature(id));
  addSingleClickListener(card.querySelector(".delete"), () => deleteFeature(card, id));
  return card;
}

function updateCard(card, feature) {
  const { name } = feature.fields;
  card.ariaLabel = name;
  card.querySelector("[name=name]").title = `${name} (${feature.measurement})`;
  card.querySelector(".delete").ariaLabel = `Delete ${name}`;
  card.querySelector(".tolerance-label").textContent = feature.is_zone ? "Tolerance" : "± Tolerance";
  const zone = card.querySelector(".zone");
  zone.hidden = feature.zone_fraction === null;
  zone.style.setProperty("--fraction", feature.zone_fraction);
  setOptionalText(card.querySelector(".note"), feature.note);
  renderReading(card, feature);
  renderFields(card, feature.fields, feature.placeholders);
}

function renderSelection() {
  for (const card of list.children) card.classList.toggle("is-selected", card.dataset.key === selectedFeatureId);
}

addSelectionListener(renderSelection);
addStateListener(() => {
  renderList(list, state.plan?.features ?? [], (feature) => feature.id, createCard, updateCard);
  if (state.added_feature_id) {
    selectFeature(state.added_feature_id);
    findCard(state.added_feature_id).scrollIntoView({ block: "nearest" });
  }
  renderSelection();
});
