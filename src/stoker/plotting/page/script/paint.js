// Smooths curves and paints them. uPlot's own series would need one x for all runs.

import { themed } from "./dom.js";
import { colourAt, page, view } from "./view.js";

const DASHES = [[], [7, 4], [2, 3], [9, 3, 2, 3]];
const LARGEST = 1e300;

export const smoothingWeight = () => 1 - 10 ** -view.smoothing;

export function colourOf(curve) {
  return page.report.runs.length > 1 ? page.colours.get(curve.run) : colourAt(curve.colour);
}

// An exponential moving average, divided by the weight so far so that it starts true. It fades
// along x at one rate for all curves, so a rare validation does not lag behind training.
export function smoothed(curve) {
  const weight = smoothingWeight();
  if (!weight) return curve.y;
  if (curve.weight === weight) return curve.smooth;
  page.report.finest ??= page.report.panels
    .flatMap((panel) => panel.curves)
    .reduce((least, { spacing }) => (spacing > 0 ? Math.min(least, spacing) : least), Infinity);
  const kept = weight ** (Math.max(curve.spacing / page.report.finest, 1) * curve.rows);
  let total = 0;
  let mass = 0;
  curve.weight = weight;
  curve.smooth = curve.y.map((y) => {
    if (y === null) return null;
    total = total * kept + y * (1 - kept);
    mass = mass * kept + (1 - kept);
    return total / mass;
  });
  return curve.smooth;
}

// The index of the nearest of the sorted values.
export function nearest(sorted, value) {
  let low = 0;
  let high = sorted.length - 1;
  while (high - low > 1) {
    const middle = (low + high) >> 1;
    if (sorted[middle] <= value) low = middle;
    else high = middle;
  }
  return value - sorted[low] < sorted[high] - value ? low : high;
}

// Where a value is on the y axis. NaN if it has no place there.
export function placed(y, isLog) {
  if (y === null || (isLog && y <= 0)) return Number.NaN;
  return isLog ? Math.log10(y) : Math.max(-LARGEST, Math.min(y, LARGEST));
}

// `box` is in the canvas's pixels, and `scales` has the ranges `x` and `y`, and `isLog`.
export function paint(context, box, scales, curves, isMarked = false) {
  const { x: [left, right], y: [bottom, top], isLog } = scales;
  const toX = (x) => box.left + ((x - left) / (right - left)) * box.width;
  // Far outside the box, a canvas would drop the whole line.
  const share = (y) => Math.max(-1e3, Math.min((top - placed(y, isLog)) / (top - bottom), 1e3));
  const toY = (y) => box.top + share(y) * box.height;

  // Points are marked on a short curve, and between gaps, where no line would show them.
  function line(xs, values, width, marksAll) {
    const ys = values.map(toY);
    const dots = new Path2D();
    context.lineWidth = width * devicePixelRatio;
    context.beginPath();
    ys.forEach((y, index) => {
      if (Number.isNaN(y)) return;
      const isFirst = !Number.isFinite(ys[index - 1]);
      context[isFirst ? "moveTo" : "lineTo"](xs[index], y);
      if (marksAll || (isFirst && !Number.isFinite(ys[index + 1]))) {
        dots.moveTo(xs[index], y);
        dots.arc(xs[index], y, 2.2 * devicePixelRatio, 0, 2 * Math.PI);
      }
    });
    context.stroke();
    context.fill(dots);
  }

  // A bar for each column of pixels, from the lowest to the highest row in it.
  function band(xs, { low, high }) {
    const least = Math.ceil(1.5 * devicePixelRatio);
    context.beginPath();
    for (let index = 0; index < xs.length; ) {
      const from = Math.floor(index ? (xs[index - 1] + xs[index]) / 2 : xs[0]);
      let [above, below, to] = [Infinity, -Infinity, from];
      for (; index < xs.length && to === from; index++) {
        to = Math.floor((xs[index] + (xs[index + 1] ?? xs[index])) / 2);
        if (Number.isNaN(toY(high[index]))) continue;
        above = Math.min(above, toY(high[index]));
        below = Math.max(below, toY(low[index]) || box.top + box.height);
      }
      if (above <= below) context.rect(from, above, Math.max(to - from, least), below - above);
    }
    context.fill();
  }

  const grey = themed("--other");
  const firstDash = Math.min(...curves.map(({ dash }) => dash));
  const isAlone = isMarked || page.drawn.length === 1;
  context.save();
  context.beginPath();
  context.rect(box.left - 3, box.top, box.width + 6, box.height);
  context.clip();
  context.lineJoin = "bevel";
  for (const curve of curves) {
    const colour = colourOf(curve) ?? (isMarked ? themed("--ink") : null);
    if (!colour && curve.dash > firstDash) continue; // In grey, keys could not be told apart.
    const xs = curve.x.map(toX);
    context.strokeStyle = context.fillStyle = colour ?? grey;
    context.setLineDash([]);
    if (colour && (curve.low || smoothingWeight())) {
      context.globalAlpha = !isAlone ? 0.12 : smoothingWeight() ? 0.25 : 0.8;
      if (curve.low) band(xs, curve);
      else line(xs, curve.y, 1, false);
    }
    const isMinor = curve.dash > firstDash;
    context.globalAlpha = (isMinor || !colour) && !isAlone ? 0.55 : 1;
    if (colour) context.setLineDash(DASHES[curve.dash % 4].map((n) => n * devicePixelRatio));
    const width = isMarked ? 2.4 : colour && !isMinor ? 1.6 : 1;
    line(xs, smoothed(curve), width, (isAlone || curves.length < 9) && xs.length <= 60);
  }
  context.restore();
}
