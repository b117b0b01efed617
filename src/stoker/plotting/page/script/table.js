// The table of runs, which sorts, filters and chooses them, and the details of one run.

import { add, byId, counted, keep, setSwatch, setText } from "./dom.js";
import { change, mark, page, statusOf, toggled, view } from "./view.js";

const SHARE = 0.42; // Of the window's height, which the table takes at most.
const MARGIN = 4; // Rows above and below those.
const collator = new Intl.Collator("en", { numeric: true });
const idOf = ({ kind, name }) => `${kind} ${name}`;

// A cell is its text, and the number that it sorts by, if it has one.
function allColumns() {
  const { runs, order, columns } = page.report;
  const ranking = columns[0]?.kind === "setting" ? undefined : columns[0];
  const rank = (_, run) => {
    const place = order.indexOf(run) + 1;
    return ranking?.cells[run][0] ? [String(place), place] : ["", null];
  };
  return [
    { name: "#", kind: "rank", cells: runs.map(rank) },
    { name: "run", kind: "name", cells: runs.map(({ name }) => [name, null]) },
    { name: "status", kind: "status", cells: runs.map((run) => [statusOf(run), null]) },
    ...columns,
    { name: "progress", kind: "progress", cells: runs.map(({ progress }) => [progress, null]) },
  ].map((column, index) => ({ ...column, index }));
}

const ruler = document.createElement("canvas").getContext("2d");

function widthOf({ name, cells }) {
  ruler.font = "13px system-ui, sans-serif";
  const texts = new Set([`${name} ↓`, ...cells.map(([text]) => text)]);
  return Math.max(...[...texts].map((text) => ruler.measureText(text).width));
}

// A word is part of a run's name, status or setting, or a test of a column, as in lr<0.1.
function passes(run, word, columns) {
  const [, name, sign, wanted] = word.match(/^(.+?)(<=|>=|[<>=])(.*)$/) ?? [];
  const keyOf = (column) => column.name.toLowerCase().replace(/^(min|max) /, "");
  const column = columns.find((each) => keyOf(each) === name);
  if (!column) {
    const searched = columns.filter(({ kind }) => ["name", "status", "setting"].includes(kind));
    return searched.some(({ cells }) => cells[run][0].toLowerCase().includes(word));
  }
  const [text, number] = column.cells[run];
  const difference = (number ?? Number.NaN) - Number(wanted);
  const isEqual = difference === 0 || text.toLowerCase() === wanted;
  if (!wanted || (sign.includes("=") && isEqual)) return true;
  return sign[0] === "<" ? difference < 0 : sign[0] === ">" && difference > 0;
}

// Empty cells come last either way, and text after numbers.
export function sortedRuns() {
  const columns = allColumns();
  const words = page.report.runs.length > 1 ? view.runFilter.toLowerCase().split(/\s+/) : [];
  const runs = page.report.order.filter((run) => words.every((word) => passes(run, word, columns)));
  const cells = columns.find((column) => idOf(column) === view.sort?.column)?.cells;
  if (!cells) return runs;
  return runs.sort((one, other) => {
    const [[text, number], [otherText, otherNumber]] = [cells[one], cells[other]];
    const order = number === null ? collator.compare(text, otherText) : number - otherNumber;
    const byKind = !text - !otherText || (number === null) - (otherNumber === null);
    return byKind || order * view.sort.sign;
  });
}

export function showDetails({ name, progress, details }) {
  const [dialog, body] = [byId("details"), byId("sections")];
  setText(byId("details-name"), name);
  body.replaceChildren();
  add(body, "p", { textContent: details.length ? progress : `${progress}. It has no run.json.` });
  for (const [title, pairs] of details) {
    add(body, "h4", { textContent: title });
    const list = add(body, "dl");
    for (const [key, value] of pairs) {
      add(list, "dt", { textContent: key });
      add(list, "dd", { textContent: value });
    }
  }
  dialog.showModal();
}

function makeHead(column) {
  const head = Object.assign(document.createElement("th"), { className: column.kind });
  const sign = () => (view.sort?.column === idOf(column) ? view.sort.sign : 0);
  const first = column.kind === "max" ? -1 : 1;
  add(head, "button", { textContent: column.name }).onclick = () => {
    byId("ranking").scrollTop = 0;
    change({ sort: { column: idOf(column), sign: -sign() || first } });
  };
  head.show = ({ index }) => {
    head.style.setProperty("--text", `var(--text-${index})`);
    head.ariaSort = ["descending", "none", "ascending"][sign() + 1];
  };
  return head;
}

function makeRow(name, columns) {
  const row = document.createElement("tr");
  const cells = columns.map(({ kind }) => add(row, "td", { className: kind }));
  for (const [index, { style }] of cells.entries()) {
    style.setProperty("--text", `var(--text-${index})`);
  }
  const label = add(cells[0], "label");
  const box = add(label, "input", { type: "checkbox", ariaLabel: `Compare ${name}` });
  const flex = add(cells[1], "div");
  const button = add(flex, "button", { className: "run" });
  const swatch = add(button, "span", { className: "swatch" });
  const about = add(flex, "button", { className: "about", ariaLabel: `Details of ${name}` });
  const texts = [label, button, ...cells.slice(2)].map((parent) => add(parent, "span"));
  const toggle = () => change({ chosen: toggled(view.chosen, name) });

  box.onchange = toggle;
  row.onclick = (event) => {
    if (event.target === about) showDetails(page.report.runs[row.run]);
    else if (label.contains(event.target)) return;
    else if (event.ctrlKey || event.metaKey || event.shiftKey) toggle();
    else change({ chosen: view.chosen.length === 1 && view.chosen[0] === name ? [] : [name] });
  };
  row.onpointerenter = (event) => mark(event.pointerType === "touch" ? null : row.run);
  button.onfocus = () => button.matches(":focus-visible") && mark(row.run);
  row.onpointerleave = button.onblur = () => mark(null);
  row.show = ([run, now]) => {
    row.run = run;
    for (const [index, column] of now.entries()) setText(texts[index], column.cells[run][0]);
    cells[2].dataset.status = cells[2].title = now[2].cells[run][0];
    box.checked = view.chosen.includes(name);
    button.ariaPressed = String(box.checked);
    row.classList.toggle("marked", run === page.marked);
    row.classList.toggle("off", !page.drawn.includes(run));
    setSwatch(swatch, page.colours.get(run) ?? "var(--other)");
  };
  return row;
}

// Only the rows near the screen are made, which keeps a click quick among hundreds of runs.
export function showTable(isWhole = false) {
  const { runs } = page.report;
  byId("sweep").hidden = runs.length < 2;
  if (runs.length < 2) return;
  const table = byId("ranking").firstChild ?? add(byId("ranking"), "table");
  const columns = allColumns();
  page.report.widths ??= columns.map(widthOf);
  for (const [index, width] of page.report.widths.entries()) {
    table.style.setProperty(`--text-${index}`, `${Math.ceil(width)}px`);
  }
  const layout = JSON.stringify(columns.map(idOf));
  keep(table.createTHead().rows[0] ?? table.tHead.insertRow(), columns, idOf, makeHead);
  const body = table.tBodies[0] ?? table.createTBody();
  const height = Number.parseFloat(getComputedStyle(table).getPropertyValue("--row"));
  const count = isWhole ? Infinity : Math.ceil((SHARE * innerHeight) / height) + 2 * MARGIN;
  const spare = Math.max(page.listed.length - count, 0);
  const above = Math.floor(byId("ranking").scrollTop / height) - MARGIN;
  const first = Math.max(Math.min(above, spare), 0);
  body.style.padding = `${first * height}px 0 ${(spare - first) * height}px`;
  keep(
    body,
    page.listed.slice(first, first + count).map((run) => [run, columns]),
    ([run]) => layout + runs[run].name,
    ([run]) => makeRow(runs[run].name, columns),
  );
  const grey = page.drawn.some((run) => !page.colours.has(run)) ? ", the first ten in colour" : "";
  const some = page.drawn.length < runs.length ? `${page.drawn.length} of ` : "";
  setText(byId("count"), `${some}${counted(runs.length, "run")}${grey}`);
  byId("everything").hidden = !some;
}

export function showMarkedRow() {
  for (const row of byId("ranking").querySelectorAll("tbody tr")) {
    row.classList.toggle("marked", row.run === page.marked);
  }
}
