// How verdicts look. Each has a symbol and a line style, so that colour is never the only sign.
const STYLES = {
  "": { symbol: "", severity: 0, colour: "#2b8cee", textColour: "#1560ae", width: 1.5, dash: [] },
  pass: { symbol: "✓", severity: 0, colour: "#009e73", textColour: "#006b4e", width: 1.5, dash: [] },
  "cannot tell": { symbol: "?", severity: 1, colour: "#e69f00", textColour: "#7a5200", width: 3.5, dash: [9, 6] },
  fail: { symbol: "✕", severity: 2, colour: "#e0301e", textColour: "#b81f10", width: 4.5, dash: [] },
};

export const getVerdictStyle = (verdict = "") => STYLES[verdict];
export const getSeverity = (verdict) => getVerdictStyle(verdict).severity;
export const prependSymbol = (verdict, text) => `${getVerdictStyle(verdict).symbol} ${text}`.trim();

export function renderReading(card, { value, verdict, has_limits }) {
  card.dataset.verdict = verdict;
  card.querySelector("output").textContent = value;
  card.querySelector(".badge").textContent = prependSymbol(verdict, verdict || (has_limits ? "" : "no limits"));
}
