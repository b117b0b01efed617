// Zooms a chart by a drag of the mouse or a finger, or by a pinch.

const LEAST_ACROSS = 6;
const LEAST_DOWN = 40;

// `zoom` gets the new ranges, `x` and perhaps `y`, or null to show everything.
export function zoomable(chart, zoom) {
  const area = chart.over;
  const pointers = new Map();
  const within = (value, most) => Math.max(0, Math.min(value, most));
  const select = (box) => chart.setSelect({ left: 0, top: 0, width: 0, height: 0, ...box }, false);
  let isPinch = false;

  function place(event) {
    const { left, top, width, height } = area.getBoundingClientRect();
    return { x: within(event.clientX - left, width), y: within(event.clientY - top, height) };
  }

  // A finger selects only along x, since up and down it scrolls the page.
  function selected({ from, to }, event) {
    const [width, height] = [Math.abs(to.x - from.x), Math.abs(to.y - from.y)];
    const hasX = width >= LEAST_ACROSS;
    const hasY = height >= LEAST_DOWN && event.pointerType !== "touch";
    const across = hasX ? { left: Math.min(from.x, to.x), width } : { width: area.clientWidth };
    const down = hasY ? { top: Math.min(from.y, to.y), height } : { height: area.clientHeight };
    return hasX || hasY ? { left: 0, top: 0, ...across, ...down, hasY } : null;
  }

  area.onpointerdown = (event) => {
    if (event.button) return;
    const from = place(event);
    pointers.set(event.pointerId, { from, to: from, value: chart.posToVal(from.x, "x") });
    area.setPointerCapture(event.pointerId);
    isPinch = pointers.size > 1;
  };
  area.onpointermove = (event) => {
    const pointer = pointers.get(event.pointerId);
    if (!pointer) return;
    pointer.to = place(event);
    select(isPinch ? null : selected(pointer, event));
    if (pointers.size !== 2) return;
    // The values that were under the fingers stay under them.
    const [one, other] = pointers.values();
    const perPixel = (other.value - one.value) / (other.to.x - one.to.x);
    const left = one.value - one.to.x * perPixel;
    const right = left + area.clientWidth * perPixel;
    if (left < right && right < Infinity) zoom({ x: [left, right] });
  };
  area.onpointerup = area.onpointercancel = (event) => {
    const pointer = pointers.get(event.pointerId);
    const box = pointer && !isPinch && event.type === "pointerup" && selected(pointer, event);
    pointers.delete(event.pointerId);
    select(null);
    if (!box) return;
    const range = (scale, ...ends) => ends.map((end) => chart.posToVal(end, scale));
    const y = box.hasY ? range("y", box.top + box.height, box.top) : null;
    zoom({ x: range("x", box.left, box.left + box.width), y });
  };
  area.ondblclick = () => zoom(null);
}
