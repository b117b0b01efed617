// The cards, and the axes of their charts, which uPlot draws.

import { add, numberText, themed } from "./dom.js";

export const HEIGHT = 270;

export function widened(low, high, share) {
  if (low === null || low > high) return [0, 1];
  const size = Math.max(Math.abs(low), Math.abs(high));
  const margin = high - low > size * 1e-12 ? (high - low) * share : size * 0.05 || 1;
  return [low - margin, high + margin];
}

// The ticks are chosen here because a diverging loss leaves the range of uPlot's own.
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

// Each argument is a function, since the axis may change while the chart lives.
export function axes(label, isWhole, isLog) {
  const lines = { stroke: () => themed("--line"), width: 1 };
  const both = { stroke: () => themed("--faint"), grid: lines, ticks: lines, incrs: [1], space: 0 };
  const across = (chart) => chart.bbox.width / devicePixelRatio / 55;
  return [
    {
      ...both,
      label,
      labelSize: 18,
      labelFont: "12px system-ui, sans-serif",
      size: 28,
      splits: (chart, _, low, high) => evenTicks(low, high, across(chart), isWhole() ? 1 : 0),
      values: (_, ticks) => ticks.map((tick) => numberText(tick, 9)),
    },
    {
      ...both,
      size: (_, labels) => 20 + 7.5 * Math.max(3, ...(labels ?? []).map((text) => text.length)),
      splits: (_, __, low, high) => (isLog() ? logTicks(low, high) : evenTicks(low, high, 7)),
      values: (_, ticks) => ticks.map((tick) => numberText(isLog() ? 10 ** tick : tick, 10)),
    },
  ];
}

const nearing = new IntersectionObserver(
  (entries) => {
    for (const { target, isIntersecting } of entries) {
      target.isNear = isIntersecting;
      if (isIntersecting) target.drawIfStale();
    }
  },
  { rootMargin: "100px" },
);

// A card draws only when it is near the screen, so a click costs the same on a page of any length.
export function makeCard(title, draw) {
  const card = Object.assign(document.createElement("section"), { className: "card" });
  card.top = add(card, "div", { className: "top" });
  add(card.top, "h2", { textContent: title });
  card.area = add(card, "div", { className: "view" });
  card.drawIfStale = () => {
    if (!card.isStale || card.hidden) return;
    card.isStale = false;
    draw();
  };
  card.redraw = () => {
    card.isStale = true;
    if (card.isNear) card.drawIfStale();
  };
  card.close = () => {
    nearing.unobserve(card);
    card.chart?.destroy();
    card.chart = null;
  };
  new ResizeObserver(() => {
    const width = card.area.clientWidth;
    if (width && width !== card.chart?.width) card.chart?.setSize({ width, height: HEIGHT });
  }).observe(card.area);
  nearing.observe(card);
  return card;
}
