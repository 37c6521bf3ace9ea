// The connection to the server: a queue of commands, and the state that the last one returned.
import { showMessage } from "./messages.js";

const POLL_INTERVAL_MS = 1000;
const OFFLINE_MESSAGE = "The server does not respond. Run view again: it restores unsaved edits.";

export let state = null;
export let photoImage = null;
const listeners = { state: [], poll: [] };
let queue = Promise.resolve();
let pendingCount = 0;
let isOffline = false;
let wakePoller = () => {};

export const addStateListener = (listener) => listeners.state.push(listener);

// `listener` also runs when only the photos' verdicts or the file's status have changed.
export function addPollListener(listener) {
  listeners.state.push(listener);
  listeners.poll.push(listener);
}

// Returns the reply, or `{ error }`. `body` is JSON or a file.
export async function postRequest(path, body = {}) {
  const isJson = !(body instanceof Blob);
  const headers = isJson ? { "Content-Type": "application/json" } : {};
  try {
    const response = await fetch(path, { method: "POST", headers, body: isJson ? JSON.stringify(body) : body });
    if (response.ok) return await response.json();
    return { error: `The request failed with status ${response.status}. See the terminal.` };
  } catch {
    return { error: OFFLINE_MESSAGE };
  }
}

// Tasks run in order, so that a save follows the edit that the same click has committed.
export function enqueueTask(task) {
  pendingCount += 1;
  document.body.ariaBusy = true;
  const result = queue.then(task).finally(() => {
    pendingCount -= 1;
    document.body.ariaBusy = pendingCount > 0;
  });
  queue = result.catch(reportError);
  return result;
}

async function loadImage(url) {
  if (!url) return null;
  const image = new Image();
  image.src = url;
  return image.decode().then(() => image, () => null);
}

async function requestState(name, commandArguments = {}, viewChanges = {}) {
  const reply = await postRequest(name, { view: { ...state?.view, ...viewChanges }, arguments: commandArguments });
  if (!reply.view) return reply;
  // The image changes with the state, so that a verdict never appears on another photo.
  if (reply.photo_url !== state?.photo_url) photoImage = await loadImage(reply.photo_url);
  const previousState = state;
  state = reply;
  for (const listener of listeners.state) listener(previousState);
  if (state.revision !== previousState?.revision) wakePoller();
  return reply;
}

// Call this only within a task.
export async function runCommand(name, commandArguments, viewChanges) {
  const reply = await requestState(name, commandArguments, viewChanges);
  showMessage(reply.error ?? reply.message, Boolean(reply.error));
  return reply;
}

export const sendCommand = (name, commandArguments) => enqueueTask(() => runCommand(name, commandArguments));
export const changeView = (viewChanges) => enqueueTask(() => runCommand("get_state", {}, viewChanges));

// Fetches new verdicts, and follows other tabs' edits and a camera that overwrites a photo.
async function pollSession() {
  const polledState = state;
  const reply = await postRequest("poll");
  if (reply.error || isOffline) showMessage(reply.error ?? "", Boolean(reply.error));
  isOffline = Boolean(reply.error);
  if (isOffline || state !== polledState || pendingCount) return;
  const photoUrl = reply.photos[state.view.photo_id]?.url ?? null;
  if (reply.revision !== state.revision || photoUrl !== state.photo_url) {
    const viewChanges = photoUrl === state.photo_url ? {} : { part_index: null, clicks: [], unattached: [] };
    await enqueueTask(() => requestState("get_state", {}, viewChanges));
  } else {
    Object.assign(state, reply);
    for (const listener of listeners.poll) listener(state);
  }
}

export async function startSession() {
  const { photos = [] } = await postRequest("poll");
  await changeView({ photo_id: photos[0]?.id ?? null });
  while (state) {
    await queue;
    await pollSession();
    if (isOffline || state.photos.every((photo) => "verdict" in photo)) {
      await new Promise((resolve) => {
        wakePoller = resolve;
        setTimeout(resolve, POLL_INTERVAL_MS);
      });
    }
  }
}
