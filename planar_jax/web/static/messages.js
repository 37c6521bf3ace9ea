// The status line. A message stays until the user's next command.
import { getElement, setText } from "./dom.js";

export function showMessage(text, isError = false) {
  setText(getElement("message"), text);
  getElement("message").className = isError ? "error" : "";
}
