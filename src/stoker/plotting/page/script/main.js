// Puts the page together, and draws it again when the rows or the view change.

import { byId, keep, setText } from "./dom.js";
import { follow, showFreshness } from "./live.js";
import { smoothingWeight } from "./paint.js";
import { makePanel } from "./panel.js";
import { makeSlides } from "./slides.js";
import { showDetails, showMarkedRow, showTable, sortedRuns } from "./table.js";
import { change, listRuns, page, statusOf, view } from "./view.js";

const INPUTS = { smoothing: "smoothing", keyFilter: "filter", runFilter: "run-filter" };
const cards = () => [...byId("cards").children];

function render() {
  const { title, runs, panels, slides } = page.report;
  for (const [name, id] of Object.entries(INPUTS)) {
    if (byId(id).value !== view[name]) byId(id).value = view[name];
  }
  const weight = smoothingWeight();
  byId("weight").value = weight ? weight.toFixed(weight < 0.99 ? 2 : 4) : "off";
  document.title = title;
  document.body.classList.toggle("several", runs.length > 1);
  setText(document.querySelector("h1"), title);
  setText(byId("runs"), runs.length === 1 ? runs[0].progress : "");
  byId("about").hidden = runs.length !== 1 || !runs[0].details.length;
  listRuns(sortedRuns());
  showFreshness();
  showTable();
  keep(
    byId("cards"),
    [...panels, ...slides],
    (item) => (item.kind ? `${item.kind} ${item.label}` : `panel ${item.name}`),
    (item) => (item.kind ? makeSlides(item) : makePanel(item)),
  );
  byId("nothing").hidden = cards().some((card) => !card.hidden);
}

function take(report) {
  const marked = page.report?.runs[page.marked]?.name;
  const index = report.runs.findIndex(({ name }) => name === marked);
  Object.assign(page, { report, marked: index < 0 ? null : index });
  document.documentElement.dataset.written = report.written;
  render();
}

function start() {
  take(JSON.parse(byId("data").textContent));
  for (const [name, id] of Object.entries(INPUTS)) {
    byId(id).oninput = () => change({ [name]: byId(id).value });
  }
  byId("about").onclick = () => showDetails(page.report.runs[0]);
  byId("everything").onclick = () => change({ chosen: [], runFilter: "" });
  byId("details").onclick = ({ target }) => {
    if (target.matches("dialog, button")) byId("details").close();
  };
  addEventListener("keydown", ({ key }) => {
    if (key === "Escape" && !byId("details").open) change({ chosen: [] });
  });
  addEventListener("viewchange", render);
  addEventListener("markchange", () => {
    showMarkedRow();
    for (const card of cards()) if (card.isNear) card.showMark?.();
  });
  byId("ranking").onscroll = window.onresize = () => showTable();
  addEventListener("beforeprint", () => {
    showTable(true);
    for (const card of cards()) card.drawIfStale();
  });
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", render);
  let statuses = page.report.runs.map(statusOf).join();
  setInterval(() => {
    const now = page.report.runs.map(statusOf).join();
    if (now === statuses) showFreshness();
    else render();
    statuses = now;
  }, 1000);
  if (page.report.isLive) follow(take);
}

if (!window.isProbe) start();
