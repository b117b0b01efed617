// The card of one quantity: its chart, its notes, and the table of its curves.

import { axes, HEIGHT, makeCard, widened } from "./axes.js";
import { add, counted, keep, numberText, setSwatch, setText, themed } from "./dom.js";
import { colourOf, nearest, paint, placed, smoothed, smoothingWeight } from "./paint.js";
import { change, choicesOf, mark, matchesKey, page, save, toggled, view } from "./view.js";
import { zoomable } from "./zoom.js";

const NO_DATA = [[0, 1], [0, 1]];

// The lowest and highest place of a curve between two x, and how many of its points have none.
function extentOf(curve, [left, right], isLog) {
  const extent = { run: curve.run, low: Infinity, high: -Infinity, undrawn: 0 };
  const [first, last] = [nearest(curve.x, left), nearest(curve.x, right)];
  for (const values of curve.low ? [curve.high, curve.y, curve.low] : [curve.y]) {
    extent.undrawn = 0;
    for (let index = first; index <= last; index++) {
      const y = placed(values[index], isLog);
      if (y < extent.low) extent.low = y;
      if (y > extent.high) extent.high = y;
      if (Number.isNaN(y) && values[index] !== null) extent.undrawn++;
    }
  }
  return extent;
}

// The ranges that show the curves. Beside sound runs, those that diverged go off the scale.
function scalesOf(curves, limits, { zoom, isLog = false, showsAll }) {
  const left = Math.min(...curves.map(({ x }) => x[0]));
  const right = Math.max(...curves.map(({ x }) => x.at(-1)));
  const x = zoom?.x ?? (left === right ? [left - 1, left + 1] : widened(left, right, 0));
  const extents = curves.map((curve) => extentOf(curve, x, isLog));
  const [floor, ceiling] = (limits ?? [null, null]).map((limit) => placed(limit, isLog));
  const isOff = (y) => Number.isFinite(y) && (y < floor || y > ceiling);
  const off = new Set(extents.filter((e) => isOff(e.low) || isOff(e.high)).map(({ run }) => run));
  const offScale = extents.every(({ run }) => off.has(run)) ? [] : [...off];
  const ends = extents.flatMap(({ low, high }) => [low, high]).filter(Number.isFinite);
  const inside = showsAll || !offScale.length ? ends : ends.filter((y) => !isOff(y));
  const y = zoom?.y ?? widened(Math.min(...inside), Math.max(...inside), 0.05);
  return { x, y, isLog, offScale, undrawn: extents.reduce((sum, e) => sum + e.undrawn, 0) };
}

function notesOn(curves, { undrawn, offScale }, { showsAll }) {
  const rows = Math.max(1, ...curves.map((curve) => curve.rows));
  const names = offScale.slice(0, 3).map((run) => page.report.runs[run].name);
  const more = offScale.length > 3 ? ` and ${offScale.length - 3} more` : "";
  return [
    names.length && !showsAll && `Off the scale: ${names.join(", ")}${more}.`,
    undrawn && `Not drawn: ${counted(undrawn, "point")} at or below zero.`,
    rows > 1 && `Thinned: the mean and the range of up to ${rows} rows a point.`,
  ].filter(Boolean).join(" ");
}

// A button that hides the curves of a key, or one curve.
function makeToggle(name) {
  const button = Object.assign(document.createElement("button"), { className: "key" });
  const swatch = add(button, "span", { className: "swatch" });
  button.append(name);
  button.onclick = () => change({ hidden: toggled(view.hidden, name) });
  button.show = (curve, colour = "currentColor") => {
    button.ariaPressed = String(!view.hidden.includes(name));
    setSwatch(swatch, colour, curve.dash);
  };
  return button;
}

function valuesAt(curve, at) {
  const point = nearest(curve.x, at);
  const y = curve.y[point];
  const where = [`${page.report.x} ${numberText(curve.x[point], 6)}`];
  if (y === null) return ["not finite", where[0]];
  if (curve.low) where.push(`${numberText(curve.low[point])} to ${numberText(curve.high[point])}`);
  if (smoothingWeight()) where.push(`smoothed ${numberText(smoothed(curve)[point], 4)}`);
  return [numberText(y), where.join(", ")];
}

export function makePanel({ name }) {
  const card = makeCard(name, draw);
  const choices = choicesOf(`panel ${name}`);
  const button = (textContent, changes) => {
    return add(card.top, "button", { textContent, onclick: () => choose(changes()) });
  };
  const reset = button("Reset zoom", () => ({ zoom: null }));
  const all = button("Full range", () => ({ showsAll: !choices.showsAll, zoom: onlyX() }));
  const log = button("Log scale", () => ({ isLog: !choices.isLog, zoom: onlyX() }));
  const onlyX = () => choices.zoom && { x: choices.zoom.x };
  const chips = add(card, "div", { className: "chips" });
  const note = add(card, "p", { className: "note" });
  const table = add(add(card, "div", { className: "keys" }), "table");
  const head = table.createTHead().insertRow();
  const heads = ["key", "last", "best"].map((textContent) => add(head, "th", { textContent }));
  const body = table.createTBody();
  let limits, listed, curves, scales, overlay;
  let at = null; // The x under the pointer.

  function choose(changes) {
    Object.assign(choices, changes);
    save();
    card.redraw();
  }

  function makeLine({ label }) {
    const row = document.createElement("tr");
    const toggle = row.insertCell().appendChild(makeToggle(label));
    const cells = ["last", "best"].map((className) => add(row, "td", { className }));
    row.show = (curve) => {
      toggle.show(curve, colourOf(curve) ?? "currentColor");
      const texts = at === null ? [curve.last, curve.best] : valuesAt(curve, at);
      for (const index of [0, 1]) setText(cells[index], texts[index]);
      row.classList.toggle("marked", curve.run === page.marked);
    };
    return row;
  }

  // Grey curves are listed only while they are pointed at, and then first.
  function showValues() {
    setText(heads[1], at === null ? "last" : "value");
    setText(heads[2], at === null ? "best" : "at");
    const marked = listed.filter((curve) => curve.run === page.marked);
    const lines = new Set([...marked, ...listed.filter(colourOf)]);
    keep(body, [...lines], (curve) => curve.label, makeLine);
  }

  function point(chart) {
    const { left, top } = chart.cursor;
    if (left < 0 && at === null) return;
    at = left >= 0 ? chart.posToVal(left, "x") : null;
    let [least, run] = [12, null];
    for (const curve of at !== null && page.drawn.length > 1 ? curves : []) {
      const index = nearest(curve.x, at);
      const y = chart.valToPos(placed(smoothed(curve)[index], scales.isLog), "y");
      const isUnder = index > 0 && index < curve.x.length - 1;
      const across = isUnder ? 0 : chart.valToPos(curve.x[index], "x") - left;
      const distance = Math.hypot(across, y - top);
      if (distance < least) [least, run] = [distance, curve.run];
    }
    mark(run);
    showValues();
  }

  // On a canvas of its own, so that pointing costs the same among 200 runs as among 2.
  function showMarked() {
    const marked = page.drawn.length > 1 ? curves.filter((curve) => curve.run === page.marked) : [];
    if (overlay) overlay.hidden = !marked.length;
    if (!marked.length) return;
    overlay ??= add(card.chart.over, "canvas", { className: "overlay" });
    const { width, height } = card.chart.bbox;
    const context = Object.assign(overlay, { width, height }).getContext("2d");
    Object.assign(context, { fillStyle: themed("--card"), globalAlpha: 0.7 });
    context.fillRect(0, 0, width, height);
    paint(context, { left: 0, top: 0, width, height }, scales, marked, true);
  }

  function makeChart() {
    const isWhole = () => curves.every(({ x }) => x.every(Number.isInteger));
    const off = () => null;
    const options = {
      width: card.area.clientWidth,
      height: HEIGHT,
      legend: { show: false },
      cursor: { y: false, points: { show: false }, bind: { mousedown: off, dblclick: off } },
      scales: { x: { time: false, range: () => scales.x }, y: { range: () => scales.y } },
      axes: axes(() => page.report.x, isWhole, () => scales.isLog),
      series: [{}, { paths: off, points: { show: false } }],
      hooks: {
        // The best run is painted last, on top. In one run, so is validation.
        draw: [({ ctx, bbox }) => {
          paint(ctx, bbox, scales, page.drawn.length > 1 ? [...curves].reverse() : curves);
          showMarked();
        }],
        setCursor: [point],
      },
    };
    card.chart = new uPlot(options, NO_DATA, card.area);
    zoomable(card.chart, (zoom) => choose({ zoom }));
  }

  function draw() {
    scales = scalesOf(curves, limits, choices);
    [reset.hidden, all.hidden] = [!choices.zoom, !scales.offScale.length];
    [log.ariaPressed, all.ariaPressed] = [String(!!choices.isLog), String(!!choices.showsAll)];
    setText(note, notesOn(curves, scales, choices));
    if (card.chart) card.chart.setData(NO_DATA);
    else makeChart();
  }

  card.showMark = () => {
    if (!card.chart || card.isStale) return;
    showValues();
    showMarked();
  };
  card.show = (panel) => {
    if (choices.x !== page.report.x) Object.assign(choices, { x: page.report.x, zoom: null });
    const places = new Map(page.drawn.map((run, place) => [run, place]));
    const matching = panel.curves.filter(({ key, run }) => places.has(run) && matchesKey(key));
    matching.sort((a, b) => places.get(a.run) - places.get(b.run) || a.dash - b.dash);
    const keys = [...new Map(matching.map((curve) => [curve.key, curve])).values()];
    const hasChips = page.report.runs.length > 1 && keys.length > 1;
    keep(chips, hasChips ? keys : [], ({ key }) => key, ({ key }) => makeToggle(key));
    listed = matching.filter(({ key }) => !(hasChips && view.hidden.includes(key)));
    curves = listed.filter(({ label }) => !view.hidden.includes(label));
    limits = panel.limits;
    card.hidden = !matching.length;
    showValues();
    card.redraw();
  };
  reset.hidden = all.hidden = true;
  return card;
}
