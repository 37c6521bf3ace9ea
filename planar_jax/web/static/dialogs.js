// The dialogs of the commands that create or replace the nominal part.
import { getElement, setOptionalText } from "./dom.js";
import { showMessage } from "./messages.js";
import { openPhoto } from "./photo_list.js";
import { enqueueTask, postRequest, sendCommand, state } from "./session.js";

// `submitValues` returns the server's reply. If that is an error, the dialog stays open.
function bindDialog(buttonId, dialogId, submitValues) {
  const dialog = getElement(dialogId);
  const form = dialog.querySelector("form");
  const errorElement = form.querySelector(".error");
  let isSubmitting = false;
  getElement(buttonId).addEventListener("click", () => {
    errorElement.textContent = "";
    dialog.showModal();
  });
  form.querySelector("[type=button]").onclick = () => dialog.close();
  form.onsubmit = async (event) => {
    event.preventDefault();
    if (isSubmitting) return;
    isSubmitting = true;
    const { error } = await submitValues(Object.fromEntries(new FormData(form)));
    isSubmitting = false;
    errorElement.textContent = error ?? "";
    if (!error) dialog.close();
  };
}

async function loadDrawing({ file, ...options }) {
  const query = new URLSearchParams({ name: file.name, ...options });
  const reply = await enqueueTask(() => postRequest(`load_drawing?${query}`, file));
  if (!reply.error) {
    await openPhoto(null);
    showMessage(reply.message);
  }
  return reply;
}

bindDialog("open-drawing", "drawing-dialog", loadDrawing);
bindDialog("suggest", "suggest-dialog", (values) => sendCommand("suggest_plan", values));
bindDialog("retrace", "retrace-dialog", () => sendCommand("retrace_part"));
getElement("retrace").addEventListener("click", () => {
  const reason = state.failure_reason;
  setOptionalText(getElement("retrace-warning"), reason && `This part does not pass: ${reason}.`);
});
getElement("show-keys").onclick = () => getElement("keys-dialog").showModal();
