// The cards of the part model, the datums, the profile and the unattached measurements.
import { addSingleClickListener, createElement, getElement, renderList } from "./dom.js";
import { bindFields, renderFields } from "./fields.js";
import { addStateListener, changeView, sendCommand, state } from "./session.js";
import { renderReading } from "./verdicts.js";

const bodyCard = getElement("body");
const profileCard = getElement("profile");

function createDatumButton({ label }) {
  const button = createElement("button", { ariaLabel: `Delete datum ${label}` });
  addSingleClickListener(button, () => sendCommand("delete_datum", { label }));
  return button;
}

function renderBody(previousState) {
  const isCalibrated = state.unit === "mm";
  renderFields(bodyCard, isCalibrated ? state.body : { edges: state.body.edges });
  getElement("uncalibrated").hidden = isCalibrated;
  if (state.is_thickness_missing && !previousState) bodyCard.querySelector("input").focus();
  renderList(getElement("datums"), state.plan?.datums ?? [], (datum) => datum.label, createDatumButton,
    (button, { label, shapes }) => Object.assign(button, { textContent: `Datum ${label} ×`, title: shapes }));
}

function renderProfile() {
  const profile = state.plan?.profile;
  profileCard.hidden = !profile;
  getElement("start").hidden = Boolean(profile);
  getElement("suggest").disabled = !state.canvas.is_measurable;
  getElement("retrace").disabled = !state.is_part_measured;
  if (!profile) return;
  renderReading(profileCard, profile);
  renderFields(profileCard, profile.fields, profile.placeholders);
}

function renderUnattached() {
  const items = state.canvas.unattached.map(({ tool, label }) => createElement("li", {}, `${tool}: ${label}`));
  getElement("unattached-values").replaceChildren(...items);
  getElement("unattached").hidden = !items.length;
}

bindFields(bodyCard, "edit_body");
bindFields(profileCard, "edit_profile");
getElement("clear-unattached").onclick = () => changeView({ unattached: [] });
for (const render of [renderBody, renderProfile, renderUnattached]) addStateListener(render);
