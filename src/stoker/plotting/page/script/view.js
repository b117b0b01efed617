// What the user has chosen, which outlasts new rows and a reload, and what follows from it.

const PALETTE = [
  "#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd",
  "#a0624f", "#e377c2", "#bcbd22", "#17becf", "#5b5bf0",
  "#e6b000", "#00897b", "#c2185b", "#7cc2ff", "#6fd67f",
  "#ff9896", "#b400d3", "#6b7d1a", "#c9a27e", "#54738c",
];
const MOST_COLOURED = 20;
const LEADING = 10;
const STORED_AS = `stoker ${location.pathname}`;

export const view = {
  smoothing: "0",
  keyFilter: "",
  runFilter: "",
  sort: null,
  chosen: [], // Names of runs.
  hidden: [], // Keys, and labels of curves.
  names: [], // The runs in the order in which they came, so that each keeps its colour.
  cards: {},
};
try {
  Object.assign(view, JSON.parse(sessionStorage.getItem(STORED_AS)));
} catch {
  // Without storage, as in a sandboxed frame, the view lasts until a reload.
}

// `listed` are the runs in the table, in its order. `drawn` are those of them that have curves.
export const page = { report: null, listed: [], drawn: [], colours: new Map(), marked: null };

export function save() {
  try {
    sessionStorage.setItem(STORED_AS, JSON.stringify(view));
  } catch {
    // As above.
  }
}

export function change(values) {
  Object.assign(view, values);
  save();
  dispatchEvent(new Event("viewchange"));
}

export function mark(run) {
  if (page.marked === run) return;
  page.marked = run;
  dispatchEvent(new Event("markchange"));
}

export function choicesOf(card) {
  view.cards[card] ??= {};
  return view.cards[card];
}

export const toggled = (list, item) =>
  list.includes(item) ? list.filter((other) => other !== item) : [...list, item];

export const colourAt = (index) => PALETTE[index] ?? `hsl(${(index * 137.5) % 360} 60% 50%)`;

export const matchesKey = (key) => key.toLowerCase().includes(view.keyFilter.trim().toLowerCase());

export function statusOf({ status, silentAt }) {
  const isOverdue = page.report.isLive && status === "running" && Date.now() / 1000 > silentAt;
  return isOverdue ? "silent" : status;
}

// Of many runs, the first in the table and the chosen ones have a colour, and the others are grey.
export function listRuns(listed) {
  const names = page.report.runs.map((run) => run.name);
  const known = view.names.filter((name) => names.includes(name));
  view.names = [...new Set([...known, ...page.report.order.map((run) => names[run])])];
  const chosen = listed.filter((run) => view.chosen.includes(names[run]));
  const leading = listed.length > MOST_COLOURED ? listed.slice(0, LEADING) : listed;
  const colours = [...new Set([...leading, ...chosen])].map((run, place) => {
    return [run, colourAt(names.length > MOST_COLOURED ? place : view.names.indexOf(names[run]))];
  });
  const drawn = chosen.length ? chosen : listed;
  Object.assign(page, { listed, drawn, colours: new Map(colours) });
}
