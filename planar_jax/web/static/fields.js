// Boxes that send their text when the user leaves them. A refused text stays, with its error.
import { createElement } from "./dom.js";
import { enqueueTask, runCommand } from "./session.js";

const fieldsByInput = new WeakMap();
let errorCount = 0;

export const findInvalidInputs = () => [...document.querySelectorAll('[aria-invalid="true"]')];
export const getField = (input) => fieldsByInput.get(input);

class Field {
  #input;
  #card;
  #command;
  #commandArguments;
  #storedValue = "";
  #pendingCount = 0;
  #errorElement = null;
  isDirty = false;

  constructor(input, card, command, commandArguments) {
    this.#input = input;
    this.#card = card;
    this.#command = command;
    this.#commandArguments = { ...commandArguments, field: input.name };
    input.autocomplete = "off";
    input.addEventListener("input", () => {
      this.isDirty = true;
      if (input.type !== "text") this.commitText();
    });
    input.addEventListener("blur", () => this.commitText());
    input.addEventListener("keydown", (event) => this.#handleKey(event));
  }

  #handleKey(event) {
    if (event.isComposing) return;
    if (event.key === "Enter") {
      this.resendText();
    } else if (event.key === "Escape" && (this.isDirty || this.#errorElement)) {
      event.stopPropagation();
      this.isDirty = false;
      this.#setError("");
      this.setStoredValue(this.#storedValue);
    }
  }

  #setError(message) {
    this.#errorElement?.remove();
    this.#errorElement = null;
    if (message) {
      errorCount += 1;
      this.#errorElement = createElement("p", { id: `error-${errorCount}`, className: "error" }, message);
      this.#card.append(this.#errorElement);
    }
    this.#input.ariaInvalid = Boolean(message);
    this.#input.setAttribute("aria-describedby", this.#errorElement?.id ?? "");
    document.dispatchEvent(new CustomEvent("fieldchecked", { detail: { isCancelled: !message && !this.#pendingCount } }));
  }

  // Another box's edit may have made a refused text valid, as when both limits move up.
  resendText() {
    this.isDirty ||= Boolean(this.#errorElement);
    this.commitText();
  }

  commitText() {
    if (!this.isDirty) return;
    const input = this.#input;
    const text = input.type === "checkbox" ? (input.checked ? "on" : "") : input.value;
    this.isDirty = false;
    this.#pendingCount += 1;
    enqueueTask(async () => {
      const { error } = await runCommand(this.#command, { ...this.#commandArguments, text });
      // Only a text box can hold a refused value; any other control returns to the stored one.
      this.#setError(input.type === "text" ? error : "");
      this.#pendingCount -= 1;
      this.setStoredValue(this.#storedValue);
    });
  }

  setStoredValue(value) {
    const input = this.#input;
    this.#storedValue = value;
    if (this.isDirty || this.#pendingCount || this.#errorElement) return;
    if (input.type === "checkbox") {
      input.checked = value;
    } else if (input.value !== value) {
      input.value = value;
      if (input === document.activeElement) input.select?.();
    }
  }
}

// Each box of `card` sends `command`, with its `name` as the argument `field`.
export function bindFields(card, command, commandArguments = {}) {
  for (const input of card.querySelectorAll("input, select")) {
    fieldsByInput.set(input, new Field(input, card, command, commandArguments));
  }
}

// A box whose name is not in `values` is hidden.
export function renderFields(card, values, placeholders = {}) {
  for (const input of card.querySelectorAll("input, select")) {
    (input.closest("label") ?? input).hidden = !(input.name in values);
    getField(input).setStoredValue(values[input.name] ?? "");
    if (input.name in placeholders) input.placeholder = placeholders[input.name];
  }
}
