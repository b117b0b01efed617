"use strict";
// The user's text enters the page only as textContent, never as markup.

const report = JSON.parse(document.getElementById("data").textContent);
const COLOURS = [
  "#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd",
  "#8c564b", "#e377c2", "#7f7f7f", "#bcbd22", "#17becf",
];
const DASHES = [[], [7, 4], [2, 3], [9, 3, 2, 3]];
const HEIGHT = 270;
const LARGEST = 1e300;
const smoothing = document.getElementById("smoothing");
const cards = [];

function add(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

function addSwatch(parent, colour, dash) {
  const { style } = add(parent, "span", { className: "swatch" });
  style.borderTopColor = COLOURS[colour % COLOURS.length];
  style.borderTopStyle = ["solid", "dashed", "dotted", "double"][dash % DASHES.length];
}

function numberText(value, digits = 6) {
  if (Number.isInteger(value) && Math.abs(value) < 1e9) return String(value);
  const rounded = Number(value.toPrecision(digits));
  const size = Math.abs(rounded);
  return size < 1e-4 || size >= 1e9 ? rounded.toExponential() : String(rounded);
}

// Axes. The ticks are chosen here because a diverging loss leaves the range of uPlot's own.

function widened(low, high, share) {
  if (low === null) return [0, 1];
  const size = Math.max(Math.abs(low), Math.abs(high));
  const margin = high - low > size * 1e-12 ? (high - low) * share : size * 0.05 || 1;
  return [low - margin, high + margin];
}

function evenTicks(low, high, most, least = 0) {
  const rough = (high - low) / Math.max(most, 2);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max([1, 2, 5, 10].find((n) => n * power >= rough) * power, least);
  const first = Math.ceil(low / step);
  const length = Math.min(Math.floor(high / step) - first + 1, 50) || 0;
  return Array.from({ length }, (_, index) => (first + index) * step);
}

function logTicks(low, high) {
  if (high - low > 2.5) return evenTicks(low, high, 7, 1);
  if (high - low < 0.8) return evenTicks(10 ** low, 10 ** high, 6).map(Math.log10);
  return evenTicks(Math.floor(low), high, 10, 1)
    .flatMap((power) => [1, 2, 5].map((n) => power + Math.log10(n)))
    .filter((tick) => low <= tick && tick <= high);
}

function axes(xLabel, isWhole, isLog) {
  const colour = (name) => () => getComputedStyle(document.body).getPropertyValue(name);
  const lines = { stroke: colour("--line"), width: 1 };
  const both = { stroke: colour("--faint"), grid: lines, ticks: lines, incrs: [1], space: 0 };
  const across = (chart) => chart.bbox.width / devicePixelRatio / 55;
  return [
    {
      ...both,
      label: xLabel,
      labelSize: 18,
      labelFont: "12px system-ui, sans-serif",
      size: 28,
      splits: (chart, _, low, high) => evenTicks(low, high, across(chart), isWhole ? 1 : 0),
      values: (_, ticks) => ticks.map((tick) => numberText(tick, 9)),
    },
    {
      ...both,
      size: (_, labels) => 20 + 7.5 * Math.max(3, ...(labels ?? []).map((label) => label.length)),
      splits: (_, __, low, high) => (isLog() ? logTicks(low, high) : evenTicks(low, high, 7)),
      values: (_, ticks) => ticks.map((tick) => numberText(isLog() ? 10 ** tick : tick, 10)),
    },
  ];
}

// Cards. A chart is made when its card first comes near the screen.

const nearing = new IntersectionObserver(
  (entries) => entries.forEach((entry) => entry.isIntersecting && entry.target.open()),
  { rootMargin: "600px" },
);

function addCard(title, words, draw) {
  const element = add(document.getElementById("cards"), "section", { className: "card" });
  const top = add(element, "div", { className: "top" });
  add(top, "h2", { textContent: title });
  const view = add(element, "div", { className: "view" });
  const card = { element, top, view, words: words.join("\n").toLowerCase(), chart: null };
  element.open = () => {
    if (card.isOpen || element.hidden) return;
    card.isOpen = true;
    draw();
  };
  new ResizeObserver(() => {
    if (view.clientWidth) card.chart?.setSize({ width: view.clientWidth, height: HEIGHT });
  }).observe(view);
  nearing.observe(element);
  cards.push(card);
  return card;
}

function smoothingWeight() {
  return 1 - 10 ** -smoothing.valueAsNumber;
}

const finestSpacing = report.panels
  .flatMap((panel) => panel.curves)
  .reduce((least, { spacing }) => (spacing > 0 ? Math.min(least, spacing) : least), Infinity);

// An exponential moving average, divided by the weight so far so that it starts true. It fades
// along x at one rate for all curves, so a rare validation does not lag behind training.
function smoothed(curve, weight) {
  const perRow = weight ** Math.max(curve.spacing / finestSpacing, 1);
  let total = 0;
  let mass = 0;
  return curve.y.map((y, index) => {
    const value = curve.means ? curve.means[index] : y;
    if (value !== null) {
      const kept = perRow ** (curve.counts?.[index] ?? 1);
      total = total * kept + value * (1 - kept);
      mass = mass * kept + (1 - kept);
    }
    return y === null ? null : total / mass;
  });
}

function nearest(sorted, value) {
  let low = 0;
  let high = sorted.length - 1;
  while (high - low > 1) {
    const middle = (low + high) >> 1;
    if (sorted[middle] <= value) low = middle;
    else high = middle;
  }
  return value - sorted[low] < sorted[high] - value ? low : high;
}

function addPanel({ name, curves }) {
  const card = addCard(name, curves.map((curve) => curve.label), draw);
  const reset = add(card.top, "button", { textContent: "Reset zoom", hidden: true });
  const log = add(card.top, "button", { textContent: "Log scale", ariaPressed: "false" });
  const isLog = () => log.ariaPressed === "true";

  const table = add(add(card.element, "div", { className: "keys" }), "table");
  const heads = ["key", "last", "best"].map((textContent) => ({ textContent }));
  const head = table.createTHead().insertRow();
  const [, lastHead, bestHead] = heads.map((properties) => add(head, "th", properties));
  const body = table.createTBody();
  const lines = curves.map((curve) => {
    const row = body.insertRow();
    const key = add(row.insertCell(), "button", { className: "key", ariaPressed: "true" });
    addSwatch(key, curve.colour, curve.dash);
    key.append(curve.label);
    key.onclick = () => toggle(key);
    const [last, best] = ["last", "best"].map((className) => add(row, "td", { className }));
    return { key, last, best };
  });

  function toggle(button) {
    button.ariaPressed = String(button.ariaPressed !== "true");
    card.update();
  }

  function showValues(at) {
    lastHead.textContent = at === null ? "last" : "value";
    bestHead.textContent = at === null ? "best" : "at";
    curves.forEach((curve, index) => {
      const { last, best } = lines[index];
      if (at === null) {
        [last.textContent, best.textContent] = [curve.last, curve.best];
        return;
      }
      const point = nearest(curve.x, at);
      const y = curve.y[point];
      last.textContent = y === null ? "not finite" : numberText(y);
      best.textContent = `${report.x} ${numberText(curve.x[point], 9)}`;
      if (smoothingWeight() && y !== null) {
        best.textContent += `, smoothed ${numberText(curve.smooth[point], 4)}`;
      }
    });
  }

  // Each curve is two series: its values, faint while they are smoothed, and the smoothed ones.
  function data() {
    const weight = smoothingWeight();
    const placed = (y) => {
      if (y === null || (isLog() && y <= 0)) return null;
      return isLog() ? Math.log10(y) : Math.max(-LARGEST, Math.min(y, LARGEST));
    };
    return uPlot.join(curves.map((curve, index) => {
      curve.smooth = weight ? smoothed(curve, weight) : curve.y;
      const isShown = lines[index].key.ariaPressed === "true";
      const shown = (values, isOn) => values.map((y) => (isOn ? placed(y) : null));
      return [curve.x, shown(curve.y, isShown && weight), shown(curve.smooth, isShown)];
    }));
  }

  // Points are marked on a short curve, and between gaps, where no line would show them.
  function marked(chart, series) {
    const values = chart.data[series];
    const own = [...values.keys()].filter((index) => values[index] !== undefined);
    const isGap = (place) => (values[own[place]] ?? null) === null;
    return own.filter((_, n) => !isGap(n) && (own.length <= 60 || (isGap(n - 1) && isGap(n + 1))));
  }

  function draw() {
    const series = curves.flatMap((curve) => ["40", ""].map((opacity) => {
      const stroke = COLOURS[curve.colour % COLOURS.length] + opacity;
      const dash = DASHES[curve.dash % DASHES.length].map((length) => length * devicePixelRatio);
      const points = { show: false, filter: marked, size: 5, fill: stroke };
      return { stroke, dash, width: opacity ? 1 : 1.6, points };
    }));
    const isWhole = curves.every((curve) => curve.x.every(Number.isInteger));
    const options = {
      width: card.view.clientWidth,
      height: HEIGHT,
      legend: { show: false },
      cursor: { y: false, drag: { x: true, y: true, uni: 40, dist: 4 } },
      scales: {
        x: { time: false, range: (_, low, high) => (low < high ? [low, high] : [low - 1, low + 1]) },
        y: { range: (_, low, high) => widened(low, high, 0.05) },
      },
      axes: axes(report.x, isWhole, isLog),
      series: [{}, ...series],
      hooks: {
        setCursor: [(chart) => {
          showValues(chart.cursor.left >= 0 ? chart.posToVal(chart.cursor.left, "x") : null);
        }],
        setSelect: [(chart) => { reset.hidden &&= !chart.select.width; }],
      },
    };
    card.chart = new uPlot(options, data(), card.view);
    card.chart.over.addEventListener("dblclick", reset.onclick);
  }

  card.update = () => {
    if (!card.chart) return;
    const { min, max } = card.chart.scales.x;
    card.chart.batch(() => {
      card.chart.setData(data());
      if (!reset.hidden) card.chart.setScale("x", { min, max });
    });
  };
  reset.onclick = () => {
    reset.hidden = true;
    card.update();
  };
  log.onclick = () => toggle(log);
  showValues(null);
}

function addSlides({ label, kind, total, frames }) {
  const card = addCard(label, [label], show);
  const moment = add(card.top, "span", { className: "moment" });
  const last = frames.length - 1;
  const steps = add(card.element, "input", {
    type: "range", className: "steps", max: last, value: last, hidden: !last, oninput: show,
    ariaLabel: `Step of ${label}`, autocomplete: "off",
  });
  if (frames.length < total) {
    add(card.element, "div", { className: "moment", textContent: `${frames.length} of ${total}` });
  }

  function showBars(content) {
    const { x, y } = JSON.parse(content);
    const bars = [x, y.map((value) => (typeof value === "number" ? value : null))];
    if (card.chart) return card.chart.setData(bars);
    const share = (chart) => 0.6 / Math.max(chart.data[0].length - 1, 1);
    const paths = uPlot.paths.bars({ size: [0.85, 60, 1] });
    const point = add(card.top, "span", { className: "moment" });
    card.top.insertBefore(point, moment);
    const showPoint = ({ cursor: { idx }, data: [at, values] }) => {
      const value = values[idx] ?? null;
      point.textContent = value === null ? "" : `${numberText(at[idx], 4)}: ${numberText(value)} at`;
    };
    const options = {
      width: card.view.clientWidth,
      height: HEIGHT,
      legend: { show: false },
      cursor: { y: false, drag: { x: false } },
      scales: {
        x: { time: false, range: (chart) => widened(chart.data[0][0] ?? null, chart.data[0].at(-1), share(chart)) },
        y: { range: (_, low, high) => widened(Math.min(low, 0), Math.max(high, 0), 0.03) },
      },
      axes: axes(kind === "Vector" ? "index" : "value", kind === "Vector", () => false),
      series: [{}, { fill: COLOURS[0], width: 0, paths, points: { show: false } }],
      hooks: { setCursor: [showPoint] },
    };
    card.chart = new uPlot(options, bars, card.view);
  }

  function show() {
    const { at, content } = frames[steps.valueAsNumber];
    moment.textContent = at;
    if (kind === "Image") {
      const image = card.view.firstChild ?? add(card.view, "img", { alt: label });
      // Small pictures are enlarged without blur, and large ones reduced without moire.
      image.onload = () => {
        const isSmall = image.naturalHeight < HEIGHT && image.naturalWidth < card.view.clientWidth;
        image.style.imageRendering = isSmall ? "pixelated" : "auto";
      };
      image.src = content;
    } else if (kind === "Text") {
      (card.view.firstChild ?? add(card.view, "pre")).textContent = content;
    } else {
      showBars(content);
    }
  }
}

function filter() {
  const wanted = document.getElementById("filter").value.toLowerCase();
  for (const card of cards) card.element.hidden = !card.words.includes(wanted);
  document.getElementById("nothing").hidden = cards.some((card) => !card.element.hidden);
}

report.runs.forEach(({ name, progress }, index) => {
  const line = add(document.getElementById("runs"), "li");
  if (report.runs.length > 1) {
    addSwatch(line, index, 0);
    add(line, "b", { textContent: name });
  }
  line.append(progress);
});
report.panels.forEach(addPanel);
report.slides.forEach(addSlides);
filter();
document.getElementById("filter").oninput = filter;
smoothing.oninput = () => {
  const weight = smoothingWeight();
  document.getElementById("weight").value = weight ? weight.toFixed(weight < 0.99 ? 2 : 4) : "off";
  for (const card of cards) card.update?.();
};
addEventListener("beforeprint", () => cards.forEach((card) => card.element.open()));
