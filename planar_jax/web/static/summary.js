// The shown part's verdict, with links to what does not pass, and the photo's other objects.
import { createElement, getElement, renderList, setText } from "./dom.js";
import { focusFeature } from "./feature_list.js";
import { addStateListener, changeView, state } from "./session.js";
import { getSeverity, prependSymbol } from "./verdicts.js";

function formatVerdict() {
  if (state.view.photo_id === null) return state.plan ? "Nominal part" : "No photo";
  const { verdict, description } = state.photos[state.view.photo_id];
  if (state.photo_error) return prependSymbol(verdict, description ?? "");
  if (!state.plan) return "No plan yet";
  const { objects } = state.canvas;
  const prefix = objects.length > 1 ? `Object ${state.part_index + 1} of ${objects.length}: ` : "";
  const texts = [state.part_verdict || "no limits", !state.is_part_measured && state.failure_reason];
  return prependSymbol(state.part_verdict, prefix + texts.filter(Boolean).join(", "));
}

// Returns what does not pass, the worst first, and then what gets no verdict.
function listFailures() {
  if (!state.plan) return [];
  const { profile, features } = state.plan;
  const entries = [
    { ...profile, id: "", name: ["profile", profile.defect].filter(Boolean).join(", ") },
    ...features.map((feature) => ({ ...feature, name: feature.fields.name })),
  ];
  const failures = entries
    .filter(({ verdict }) => state.is_part_measured && getSeverity(verdict))
    .sort((first, second) => getSeverity(second.verdict) - getSeverity(first.verdict));
  const unjudged = entries.filter((entry) => !entry.has_limits && !failures.includes(entry));
  const name = unjudged.length > 1 ? `${unjudged.length} have no limits` : `${unjudged[0]?.name} has no limits`;
  return unjudged.length ? [...failures, { id: unjudged[0].id, verdict: "", name }] : failures;
}

function updateButton(button, verdict, text) {
  button.dataset.verdict = verdict;
  button.ariaLabel = [text, verdict].filter(Boolean).join(": ");
  setText(button, prependSymbol(verdict, text));
}

addStateListener(() => {
  setText(getElement("verdict"), formatVerdict());
  getElement("verdict").dataset.verdict = state.photo_error ? "cannot tell" : state.part_verdict;
  renderList(getElement("failures"), listFailures(), ({ id }) => id,
    ({ id }) => createElement("button", { onclick: () => (id ? focusFeature(id) : getElement("profile").focus()) }),
    (button, { verdict, name }) => updateButton(button, verdict, name));
  const { objects } = state.canvas;
  renderList(getElement("parts"), objects.length > 1 ? objects : [], ({ index }) => index,
    ({ index }) => createElement("button", { onclick: () => changeView({ part_index: index, clicks: [] }) }),
    (button, { index, verdict }) => {
      updateButton(button, verdict, String(index + 1));
      button.ariaPressed = index === state.part_index;
    });
});
