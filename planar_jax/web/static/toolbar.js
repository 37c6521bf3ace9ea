// The tools in their groups, and the prompt of the chosen one.
import { createElement, getElement, renderList, setText } from "./dom.js";
import { addStateListener, changeView, enqueueTask, runCommand, state } from "./session.js";

const IDLE_PROMPT = "Drag to move; scroll or pinch to zoom.";
let shownGroup;

export function cancelTool() {
  enqueueTask(() => runCommand("get_state", {}, state.view.clicks.length ? { clicks: [] } : { tool: null }));
}

// Earlier clicks may still be queued, so `can_finish` is read when the task runs.
export const finishTool = () => enqueueTask(() => state.can_finish && runCommand("finish_tool"));

function createGroupButton(group) {
  const showGroup = () => {
    shownGroup = group;
    renderToolbar();
  };
  return createElement("button", { onclick: showGroup }, group);
}

function createToolButton(tool) {
  return createElement("button", { onclick: () => changeView({ tool, clicks: [] }) }, tool);
}

function renderToolbar() {
  const toolsByGroup = Object.groupBy(state.tools, ({ group }) => group);
  shownGroup ??= state.tools[0].group;
  renderList(getElement("tool-groups"), Object.keys(toolsByGroup), String, createGroupButton, (button, group) => {
    button.ariaPressed = group === shownGroup;
  });
  const tools = toolsByGroup[shownGroup].map(({ name }) => name);
  renderList(getElement("tools"), tools, String, createToolButton, (button, tool) => {
    button.ariaPressed = tool === state.view.tool;
  });
  getElement("select").ariaPressed = !state.view.tool;
  const shadingNote = state.canvas.valid_region.length ? " The shaded area is not calibrated." : "";
  setText(getElement("prompt"), state.prompt || IDLE_PROMPT + shadingNote);
  getElement("prompt").classList.toggle("is-idle", !state.prompt);
  getElement("finish").hidden = !state.can_finish;
  getElement("cancel").hidden = !state.view.clicks.length;
}

getElement("select").onclick = () => changeView({ tool: null, clicks: [] });
getElement("finish").onclick = finishTool;
getElement("cancel").onclick = cancelTool;
addStateListener(renderToolbar);
