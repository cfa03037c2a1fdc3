// Building the page. Strings only ever become text nodes, so nothing a model says can be markup.

export const byId = (id) => document.getElementById(id);

export const el = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.filter((child) => child || child === 0));
  return node;
}

/** Give `parent` these children, changing only what differs, so that focus and selection survive. */
export function update(parent, ...children) {
  children.forEach((child, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(child);
    else if (old.isEqualNode(child)) return;
    else if (child instanceof Element && old.tagName === child.tagName) {
      for (const name of old.getAttributeNames()) if (!child.hasAttribute(name)) old.removeAttribute(name);
      for (const { name, value } of child.attributes) old.setAttribute(name, value);
      update(old, ...child.childNodes);
    } else old.replaceWith(child);
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

/** Give `parent` these very nodes. One that has the focus keeps it. */
export function place(parent, nodes) {
  const [wanted, focused] = [new Set(nodes), document.activeElement];
  for (const old of [...parent.children]) if (!wanted.has(old)) old.remove();
  let next = parent.firstElementChild;
  for (const node of nodes) node === next ? (next = next.nextElementSibling) : parent.insertBefore(node, next);
  if (focused !== document.activeElement && parent.contains(focused)) focused.focus({ preventScroll: true });
}

/** The items in which `wanted` occurs: exact matches first, then those where it starts a word. An item has several names. */
export function search(items, wanted, namesOf) {
  wanted = wanted.trim().toLowerCase();
  const rank = (name) => {
    const at = name.indexOf(wanted);
    return at < 0 ? Infinity : name === wanted ? 0 : at === 0 ? 1 : /[a-z\d]/.test(name[at - 1]) ? 3 : 2;
  };
  const ranked = items.map((item) => [item, Math.min(...namesOf(item).map((name) => rank(name.toLowerCase())))]);
  return ranked.filter(([, each]) => each < Infinity).sort((a, b) => a[1] - b[1]).map(([item]) => item);
}

export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

/** About three digits; a dash for a value that is not known. */
export function figure(value) {
  if (value == null) return "–";
  return value.toLocaleString("en", { maximumFractionDigits: value >= 100 ? 0 : value >= 10 ? 1 : 2 });
}

export function duration(seconds) {
  for (const [unit, size] of [["d", 86400], ["h", 3600], ["min", 60]]) {
    if (seconds >= size) return `${Math.floor(seconds / size)} ${unit}`;
  }
  return `${Math.max(0, Math.floor(seconds))} s`;
}
