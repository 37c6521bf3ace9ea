// The feature that the list and the canvas both highlight.
export let selectedFeatureId = null;
const listeners = [];

export const addSelectionListener = (listener) => listeners.push(listener);

export function selectFeature(featureId) {
  if (featureId === selectedFeatureId) return;
  selectedFeatureId = featureId;
  for (const listener of listeners) listener();
}
