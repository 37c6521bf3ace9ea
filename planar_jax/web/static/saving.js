// Save, undo and redo, and the status of the plan's file.
import { getElement, setOptionalText, setText } from "./dom.js";
import { findInvalidInputs, getField } from "./fields.js";
import { showMessage } from "./messages.js";
import { addPollListener, enqueueTask, runCommand, sendCommand, state } from "./session.js";

export function savePlan(command = "save_plan") {
  getField(document.activeElement)?.commitText();
  for (const input of findInvalidInputs()) getField(input).resendText();
  enqueueTask(() => {
    const [invalidInput] = findInvalidInputs();
    if (!invalidInput) return runCommand(command);
    invalidInput.focus();
    invalidInput.closest(".card").scrollIntoView({ block: "nearest" });
    showMessage("Not saved. Correct the marked box, or press Esc in it to restore its value.", true);
  });
}

// The revision is read when the task runs, after this tab's earlier edits.
export function stepHistory(direction) {
  enqueueTask(() => runCommand(`${direction}_command`, { revision: state.revision }));
}

function formatStatus(invalidCount) {
  if (invalidCount) return invalidCount > 1 ? `${invalidCount} boxes have errors` : "A box has an error";
  if (state.has_conflict) return "Changed elsewhere";
  if (state.is_unsaved) return "● Unsaved";
  return state.plan ? "✓ Saved" : "";
}

function renderStatus() {
  const invalidCount = findInvalidInputs().length;
  setText(getElement("save-status"), formatStatus(invalidCount));
  getElement("save-status").className = invalidCount ? "error" : "";
  getElement("save").classList.toggle("primary", state.is_unsaved);
  setText(getElement("plan-path"), state.plan_path.split(/[\\/]/).at(-1));
  getElement("plan-path").title = state.plan_path;
  document.title = `${state.is_unsaved ? "● " : ""}${getElement("plan-path").textContent}`;
  for (const direction of ["undo", "redo"]) {
    // A `disabled` button would ignore the click that commits a box, and drop the focus.
    getElement(direction).ariaDisabled = !state[`${direction}_label`];
    getElement(direction).title = state[`${direction}_label`];
  }
  getElement("conflict").hidden = !state.has_conflict;
  setOptionalText(getElement("notice"), state.notice);
  setOptionalText(getElement("draft-error"), state.draft_error && `Unsaved edits are not kept. ${state.draft_error}`);
}

addPollListener(renderStatus);
document.addEventListener("fieldchecked", ({ detail }) => {
  if (detail.isCancelled) showMessage("");
  renderStatus();
});
getElement("save").onclick = () => savePlan();
getElement("overwrite").onclick = () => savePlan("overwrite_plan");
getElement("reload").onclick = () => sendCommand("reload_plan");
getElement("undo").onclick = () => stepHistory("undo");
getElement("redo").onclick = () => stepHistory("redo");
// The server's draft has every other edit.
addEventListener("beforeunload", (event) => {
  if (findInvalidInputs().length || getField(document.activeElement)?.isDirty) event.preventDefault();
});
