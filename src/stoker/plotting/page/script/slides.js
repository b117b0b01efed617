// The card of one key's pictures, texts, vectors or histograms, with a slider over its steps.

import { axes, HEIGHT, makeCard, widened } from "./axes.js";
import { add, numberText, setText } from "./dom.js";
import { choicesOf, colourAt, matchesKey, page, save } from "./view.js";

function makeBars(card, kind, readout, bars) {
  const share = (chart) => 0.6 / Math.max(chart.data[0].length - 1, 1);
  const showPoint = ({ cursor: { idx }, data: [at, values] }) => {
    const value = values[idx] ?? null;
    setText(readout, value === null ? "" : `${numberText(at[idx], 4)}: ${numberText(value)} at`);
  };
  const paths = uPlot.paths.bars({ size: [0.85, 60, 1] });
  const options = {
    width: card.area.clientWidth,
    height: HEIGHT,
    legend: { show: false },
    cursor: { y: false, drag: { x: false } },
    scales: {
      x: { time: false, range: (u) => widened(u.data[0][0] ?? null, u.data[0].at(-1), share(u)) },
      y: { range: (_, low, high) => widened(Math.min(low, 0), Math.max(high, 0), 0.03) },
    },
    axes: axes(kind === "Vector" ? "index" : "value", () => kind === "Vector", () => false),
    series: [{}, { fill: colourAt(0), width: 0, paths, points: { show: false } }],
    hooks: { setCursor: [showPoint] },
  };
  return new uPlot(options, bars, card.area);
}

export function makeSlides({ label, kind }) {
  const card = makeCard(label, draw);
  const choices = choicesOf(`${kind} ${label}`);
  const addMoment = () => add(card.top, "span", { className: "moment" });
  const readout = kind === "Image" || kind === "Text" ? null : addMoment();
  const moment = addMoment();
  const steps = add(card, "input", { type: "range", className: "steps" });
  steps.ariaLabel = `Step of ${label}`;
  const note = add(card, "p", { className: "note" });
  let frames;

  function draw() {
    const { at, content } = frames[steps.valueAsNumber];
    setText(moment, at);
    if (kind === "Image") {
      const image = card.area.firstChild ?? add(card.area, "img", { alt: label });
      // Small pictures are enlarged without blur, and large ones reduced without moire.
      image.onload = () => {
        const isSmall = image.naturalHeight < HEIGHT && image.naturalWidth < card.area.clientWidth;
        image.style.imageRendering = isSmall ? "pixelated" : "auto";
      };
      if (image.src !== content) image.src = content;
    } else if (kind === "Text") {
      setText(card.area.firstChild ?? add(card.area, "pre"), content);
    } else {
      const { x, y } = JSON.parse(content);
      const bars = [x, y.map((value) => (typeof value === "number" ? value : null))];
      if (card.chart) card.chart.setData(bars);
      else card.chart = makeBars(card, kind, readout, bars);
    }
  }

  // At its end the slider follows new steps. Elsewhere it stays at its row.
  steps.oninput = () => {
    choices.row = steps.valueAsNumber < frames.length - 1 ? frames[steps.valueAsNumber].row : null;
    save();
    draw();
  };
  card.show = (slides) => {
    frames = slides.frames;
    const chosen = frames.findIndex(({ row }) => row >= (choices.row ?? Infinity));
    const max = frames.length - 1;
    Object.assign(steps, { max, value: chosen < 0 ? max : chosen, hidden: !max });
    setText(note, frames.length < slides.total ? `${frames.length} of ${slides.total}` : "");
    const isShown = page.drawn.includes(slides.run) && page.colours.has(slides.run);
    card.hidden = !isShown || !matchesKey(slides.key);
    card.redraw();
  };
  return card;
}
