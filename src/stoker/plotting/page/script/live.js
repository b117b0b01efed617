// Takes in newer versions of the page, and says how fresh it is. See probe.js for the other side.

import { add, byId, setText } from "./dom.js";
import { page, statusOf } from "./view.js";

const PAUSE = 1000;
const PATIENCE = 30_000;
const UNITS = [[86400, "d"], [3600, "h"], [60, "min"]];
const BY_URGENCY = ["failed", "silent", "running", "suspended", "finished", "stopped"];
let isReachable = true;

function ageText(seconds) {
  const [size, unit] = UNITS.find(([size]) => seconds >= size) ?? [1, "s"];
  return `${Math.floor(Math.max(seconds, 0) / size)} ${unit} ago`;
}

export function showFreshness() {
  const { runs, written, isLive } = page.report;
  const statuses = runs.map(statusOf);
  const counts = [...new Set(statuses)].filter((status) => status !== "unknown").map((status) => {
    const count = statuses.filter((each) => each === status).length;
    return runs.length > 1 ? `${count} ${status}` : status;
  });
  setText(byId("status"), counts.join(", "));
  byId("status").dataset.status = BY_URGENCY.find((status) => statuses.includes(status)) ?? "";
  const age = ageText(Date.now() / 1000 - written);
  const lost = isReachable ? "" : ". Its file cannot be reached now.";
  setText(byId("age"), isLive ? `updated ${age}${lost}` : `written ${age}`);
  byId("age").title = new Date(written * 1000).toLocaleString();
}

// The text of the file's data, "" if it has not changed, and null if there is no answer.
function probe() {
  const url = Object.assign(new URL(location.href), { hash: "" });
  url.searchParams.set("at", Date.now()); // Past any cache.
  const name = `stoker ${document.documentElement.dataset.written}`;
  const frame = add(document.body, "iframe", { hidden: true, name, src: url });
  const listening = new AbortController();
  return new Promise((resolve) => {
    const take = ({ source, data }) => source === frame.contentWindow && resolve(data);
    addEventListener("message", take, { signal: listening.signal });
    frame.onload = () => setTimeout(resolve, PAUSE, null);
    setTimeout(resolve, PATIENCE, null);
  }).finally(() => {
    listening.abort();
    frame.remove();
  });
}

export async function follow(take) {
  for (;;) {
    const isQuiet = page.report.runs.every(({ status }) => !/running|unknown/.test(status));
    await new Promise((resolve) => setTimeout(resolve, isQuiet ? 3 * PAUSE : PAUSE));
    if (document.hidden) continue;
    const text = await probe();
    isReachable = text !== null;
    if (!text) continue;
    try {
      take(JSON.parse(text));
    } catch (error) {
      if (!(error instanceof SyntaxError)) throw error; // A copy may be half way through the file.
    }
  }
}
