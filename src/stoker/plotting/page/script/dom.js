// Elements and text. A run's text enters the page only as textContent, never as markup.

export const byId = (id) => document.getElementById(id);

export function add(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

// Text that stays the same is left alone, or an update would end the user's selection of it.
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

// Gives the parent a child for each item, in order. A child is kept from one call to the next, and
// with it its focus, its scroll position and a click that is under way.
export function keep(parent, items, keyOf, create) {
  const old = new Map([...parent.children].map((child) => [child.key, child]));
  const children = items.map((item) => {
    const key = keyOf(item);
    const child = old.get(key) ?? Object.assign(create(item), { key });
    old.delete(key);
    return child;
  });
  for (const child of old.values()) {
    child.close?.();
    child.remove();
  }
  let next = parent.firstElementChild;
  children.forEach((child, index) => {
    if (child === next) next = next.nextElementSibling;
    else parent.insertBefore(child, next);
    child.show(items[index]);
  });
}

export function setSwatch({ style }, colour, dash = 0) {
  style.borderTopColor = colour;
  style.borderTopStyle = ["solid", "dashed", "dotted", "double"][dash % 4];
}

export const themed = (name) => getComputedStyle(document.body).getPropertyValue(name);

// Large numbers keep their whole part, and three decimals.
export function numberText(value, digits = 6) {
  const size = Math.abs(value);
  if (size >= 1000 && size < 1e12) return String(Number(value.toFixed(Math.max(digits - 4, 3))));
  const rounded = Number(value.toPrecision(digits));
  return size && (size < 1e-4 || size >= 1e12) ? rounded.toExponential() : String(rounded);
}

export const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
