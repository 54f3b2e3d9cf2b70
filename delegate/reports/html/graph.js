// Draws the part of the graph that is in view, so that its size does not slow the page.

const data = JSON.parse(byId("data").textContent);
const { cards, first } = data;
const drawings = [data, ...data.folded];
const [WIDTH, HEIGHT, COLUMN, ROW] = [204, 52, 244, 88];
const [LEAST_ZOOM, MOST_ZOOM, LEGIBLE_ZOOM] = [0.04, 2.5, 0.3];
const [graph, scene] = [byId("graph"), byId("scene")];
const view = { x: 0, y: 0, zoom: 1 }; // the point in the middle of the screen
const marks = { chosen: null, focused: null, found: null, colour: "" };
const MOST_OPENED = 12;
let painted, boxes, wires, frames, whole;

function byId(id) {
  return document.getElementById(id);
}

// Text enters the page only through `append`, which never parses it.
function add(parent, tag, attributes = {}, text = "") {
  const element = document.createElementNS(parent.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(text);
  return parent.appendChild(element);
}

const counted = (number) => number.toLocaleString("en");
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const scaled = ([column, row]) => ({ x: column * COLUMN, y: row * ROW });
const around = ({ x, y }, dx, dy) => ({ left: x - dx, right: x + dx, top: y - dy, bottom: y + dy });
const meets = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
const holds = (a, b) => a.left <= b.left && b.right <= a.right && a.top <= b.top && b.bottom <= a.bottom;
const union = (areas) =>
  areas.reduce((a, b) => ({
    left: Math.min(a.left, b.left),
    right: Math.max(a.right, b.right),
    top: Math.min(a.top, b.top),
    bottom: Math.max(a.bottom, b.bottom),
  }));

cards.forEach((card, id) => {
  const members = card.members?.map((member) => cards[member]) ?? [];
  const most = (key) => members.reduce((a, member) => Math.max(a, member[key]), 0);
  card.id = id;
  card.isDrawn = Boolean(data.places[id] ?? card.members);
  card.label ??= card.name;
  card.partitions ??= [];
  card.calls ??= [];
  card.operations = (card.operations ?? []).map((position) => data.operations[position]);
  card.cost ??= members.reduce((sum, member) => sum + member.cost, 0);
  card.error = Number(card.plot?.own ?? most("error"));
  const has = (kind) => card.operations.some((operation) => operation.kind === kind);
  const own = [has("inserted") && "+", has("conversion") && "⇄", card.inexact && "≈"];
  card.tags = [...new Set([...own, ...members.flatMap((member) => member.tags)])].filter(Boolean);
});

function useDrawing({ places, edges, frames: outlines }) {
  for (const card of cards) Object.assign(card, { reads: [], feeds: [], at: places[card.id] && scaled(places[card.id]) });
  [boxes, wires, frames, painted] = [cards.filter((card) => card.at), [], outlines, null];
  for (const [from, to, bends] of edges) {
    const [a, b] = [cards[from], cards[to]];
    a.feeds.push(b);
    b.reads.push(a);
    if (!a.at || !b.at) continue;
    const via = (bends ?? []).map(scaled);
    const area = union([a.at, ...via, b.at].map((point) => around(point, WIDTH, HEIGHT)));
    wires.push({ a, b, via, area, far: !bends });
  }
  for (const frame of frames) {
    const reach = Math.max(frame.reach * COLUMN + WIDTH / 2 + 40, frames.length > 1 ? frame.title.length * 5 : 0);
    const [top, bottom] = [(frame.top - 0.9) * ROW, (frame.top + frame.rows - 0.4) * ROW];
    frame.area = { left: -reach, right: reach, top, bottom };
  }
  whole = union(frames.map((frame) => frame.area));
}

// From 0 to 1. Errors are spread over four powers of ten.
function heats() {
  const key = marks.colour;
  const most = boxes.reduce((a, card) => (Number.isFinite(card[key]) ? Math.max(a, card[key]) : a), 0) || 1;
  return (card) => clamp(key === "cost" ? card.cost / most : 1 + Math.log10(card.error / most) / 4, 0, 1);
}

function route({ a, b, via, far }) {
  let [x, y] = [a.at.x, a.at.y + HEIGHT / 2];
  const end = { x: b.at.x + clamp(((via.at(-1) ?? a.at).x - b.at.x) / 5, -70, 70), y: b.at.y - HEIGHT / 2 };
  if (far) {
    const side = Math.max(a.at.x, b.at.x) + WIDTH;
    return `M${x + WIDTH / 2},${a.at.y}C${side},${a.at.y} ${side},${b.at.y} ${b.at.x + WIDTH / 2},${b.at.y}`;
  }
  let path = `M${x},${y}`;
  const curve = (toX, toY) => `C${x},${(y + toY) / 2} ${toX},${(y + toY) / 2} ${toX},${toY}`;
  for (const bend of via) {
    path += `${curve(bend.x, bend.y - HEIGHT / 2)}v${HEIGHT}`;
    [x, y] = [bend.x, bend.y + HEIGHT / 2];
  }
  return `${path}${curve(end.x, end.y - 6)}v6m-3.5,-6l3.5,6l3.5,-6`;
}

// A partition's outline hugs its boxes and edges, so that it encloses no other node.
function paintPartitions(shownBoxes, shownWires) {
  let path = "";
  for (const { at, partitions } of shownBoxes) {
    if (partitions.length) path += `M${at.x - WIDTH / 2},${at.y - HEIGHT / 2}h${WIDTH}v${HEIGHT}h${-WIDTH}z`;
  }
  const paths = [path];
  for (const wire of shownWires) {
    const { a, b, via, far } = wire;
    if (far || !a.partitions.some((number) => b.partitions.includes(number))) continue;
    paths.push(route(wire));
    if (via.length || Math.abs(a.at.x - b.at.x) > WIDTH / 2) continue;
    const [left, right] = [Math.max(a.at.x, b.at.x) - WIDTH / 2, Math.min(a.at.x, b.at.x) + WIDTH / 2];
    for (const down of [ROW / 2 - 8, ROW / 2, ROW / 2 + 8]) paths.push(`M${left},${a.at.y + down}H${right}`);
    paths.push(`M${left},${a.at.y}V${b.at.y}M${right},${a.at.y}V${b.at.y}`);
  }
  for (const layer of ["rim", "inside"]) add(scene, "path", { class: layer, d: paths.join("") });
}

function cut(text, most, keepEnd = false) {
  if (text.length <= most) return text;
  return keepEnd ? `…${text.slice(1 - most)}` : `${text.slice(0, most - 1)}…`;
}

// Each placement gets its share of a mixed module's width, and enough to be seen.
function paintShares(box, { counts, members }) {
  const LEAST = 16;
  let x = 0;
  for (const [placement, count] of counts) {
    const width = LEAST + ((WIDTH - LEAST * counts.length) * count) / members.length;
    add(box, "rect", { class: `share ${placement}`, x, width, height: HEIGHT });
    x += width;
  }
  add(box, "rect", { class: "outline", width: WIDTH, height: HEIGHT });
}

// A port has no placement, and a mixed module's counts stand in place of its shape.
function whereabouts({ placement, partitions }) {
  if (placement === "port" || placement === "mixed") return "";
  if (partitions.length > 1) return `${partitions.length} partitions`;
  return partitions.length ? `device P${partitions[0]}` : placement;
}

function paintBox(card, legible, heat) {
  const isPort = card.placement === "port";
  const classes = ["box", card.placement];
  if (card.diverges) classes.push("diverges");
  if (card === marks.focused) classes.push("focused");
  const isFound = (card.members ?? [card.id]).some((id) => marks.found?.has(cards[id]));
  if (card === marks.chosen) classes.push("chosen");
  else if (marks.found && !isFound) classes.push("faded");
  const transform = `translate(${card.at.x - WIDTH / 2},${card.at.y - HEIGHT / 2})`;
  const box = add(scene, "g", { class: classes.join(" "), "data-id": card.id, transform });
  if (marks.colour) box.style.cssText = `--fill: color-mix(in srgb, var(--hot) ${100 * heat(card)}%, var(--paper)); --text: var(--ink)`;
  if (card.members) add(box, "rect", { x: 4, y: 4, width: WIDTH, height: HEIGHT, rx: 5 });
  add(box, "rect", { width: WIDTH, height: HEIGHT, rx: isPort ? 16 : 5 });
  if (card.placement === "mixed" && !marks.colour) paintShares(box, card);
  if (card === marks.chosen || card === marks.focused) {
    add(box, "rect", { class: "ring", x: -5, y: -5, width: WIDTH + 10, height: HEIGHT + 10, rx: 9 });
  }
  add(box, "title", {}, `${card.op} ${card.label}`);
  if (!legible) return;
  const where = whereabouts(card);
  const id = card.isNode ? `#${card.id}` : "";
  add(box, "text", { class: "op", x: 9, y: 16 }, cut(card.op, 25 - id.length));
  add(box, "text", { class: "where", x: WIDTH - 8, y: 16 }, id);
  add(box, "text", { x: 9, y: 31 }, cut(card.label, 28, true));
  add(box, "text", { x: 9, y: 45 }, cut(card.shape, 27 - where.length));
  add(box, "text", { class: "where", x: WIDTH - 8, y: 45 }, where);
  card.tags.forEach((tag, position) => {
    add(box, "circle", { class: "badge", cx: WIDTH - 14 - 19 * position, cy: -4, r: 8 });
    add(box, "text", { class: "tag", x: WIDTH - 14 - 19 * position, y: 0 }, tag);
  });
}

// The chosen node opens to the right, into what the device runs for it.
function paintOpened({ at, operations }) {
  const shown = operations.slice(0, MOST_OPENED);
  const rest = operations.length - shown.length;
  const opened = add(scene, "g", { id: "opened", transform: `translate(${at.x + WIDTH / 2 + 22},${at.y - HEIGHT / 2})` });
  add(opened, "path", { class: "edge chosen", d: `M-17,${HEIGHT / 2}h17` });
  add(opened, "rect", { class: "frame", width: 184, height: Math.max(28 + 24 * (shown.length + (rest > 0)), HEIGHT), rx: 6 });
  add(opened, "text", { x: 8, y: 16 }, "runs as");
  shown.forEach(({ op, text, kind, owners }, position) => {
    const attributes = { class: `operation ${kind}`, "data-nodes": owners.join(), transform: `translate(6,${23 + 24 * position})` };
    const row = add(opened, "g", attributes);
    add(row, "rect", { width: 172, height: 20, rx: 4 });
    const sign = { inserted: "+ ", conversion: "⇄ ", own: "" }[kind];
    add(row, "text", { x: 6, y: 14 }, cut(sign + op, 19) + (owners.length > 1 ? ` ×${owners.length}` : ""));
    add(row, "title", {}, text);
  });
  if (rest) add(opened, "text", { x: 8, y: 38 + 24 * shown.length }, `and ${rest} more, on its card`);
}

function paint(area, legible) {
  scene.replaceChildren();
  for (const frame of frames.length > 1 ? frames : []) {
    if (!meets(frame.area, area)) continue;
    const { left, right, top, bottom } = frame.area;
    add(scene, "rect", { class: "frame", x: left, y: top, width: right - left, height: bottom - top, rx: 12 });
    const back = frame.callers.length ? { "data-id": frame.callers[0] } : {};
    add(scene, "text", { class: "title", x: left + 14, y: top + 24, ...back }, frame.title);
  }
  const shownBoxes = boxes.filter((card) => meets(around(card.at, WIDTH, HEIGHT), area));
  const shownWires = wires.filter((wire) => meets(wire.area, area));
  paintPartitions(shownBoxes, shownWires);
  const isChosen = ({ a, b }) => a === marks.chosen || b === marks.chosen;
  const stubs = ({ a, b }) => `M${a.at.x + WIDTH / 2},${a.at.y}l32,16M${b.at.x + WIDTH / 2},${b.at.y}l32,-16`;
  const stroke = (kind, paths) => add(scene, "path", { class: `edge ${kind}`, d: paths.join("") });
  stroke("near", shownWires.filter((wire) => !wire.far).map(route));
  stroke("far", shownWires.filter((wire) => wire.far).map(stubs));
  stroke("chosen", shownWires.filter(isChosen).map(route));
  const heat = heats();
  for (const card of shownBoxes) paintBox(card, legible, heat);
  if (legible && marks.chosen?.at && marks.chosen.operations.length) paintOpened(marks.chosen);
  painted = { area, legible };
}

function show(changes = {}) {
  Object.assign(view, changes);
  view.zoom = clamp(view.zoom, LEAST_ZOOM, MOST_ZOOM);
  view.x = clamp(view.x, whole.left, whole.right);
  view.y = clamp(view.y, whole.top, whole.bottom);
  const { x, y, zoom } = view;
  const [dx, dy] = [graph.clientWidth / 2 / zoom, graph.clientHeight / 2 / zoom];
  const legible = zoom >= LEGIBLE_ZOOM;
  if (painted?.legible !== legible || !holds(painted.area, around(view, dx, dy))) {
    paint(around(view, 2 * dx, 2 * dy), legible);
  }
  scene.setAttribute("transform", `scale(${zoom}) translate(${dx - x},${dy - y})`);
  byId("subgraphs").selectedIndex = frames.findLastIndex(({ area }) => area.top <= y);
  const percent = (length) => `${(100 * length) / (whole.bottom - whole.top)}%`;
  const [top, bottom] = [Math.max(y - dy, whole.top), Math.min(y + dy, whole.bottom)];
  Object.assign(byId("thumb").style, { top: percent(top - whole.top), height: percent(bottom - top) });
}

function mark(changes) {
  Object.assign(marks, changes);
  painted = null;
  show();
}

// Shows the whole area if it fits at `least` zoom, and else its beginning.
function fit(area, least) {
  const { clientWidth: width, clientHeight: height } = graph;
  const [wide, tall] = [area.right - area.left + 20, area.bottom - area.top + 20];
  const needed = Math.min(width / wide, height / tall);
  const zoom = clamp(needed >= least ? needed : Math.min(width / wide, least * 1.4), least, 1.1);
  const inside = boxes.filter(({ at }) => area.top < at.y && at.y < area.bottom);
  const head = inside.reduce((a, b) => (b.at.y < a.at.y ? b : a), inside[0]);
  const x = wide * zoom > width + 1 && head ? head.at.x : 0;
  show({ zoom, x, y: area.top - 10 + Math.min(tall, height / zoom) / 2 });
}

// Whatever is not on the device is painted last, so that one node among thousands still shows.
function paintOverview() {
  const canvas = byId("overview").firstElementChild;
  [canvas.width, canvas.height] = [canvas.clientWidth, canvas.clientHeight];
  const context = canvas.getContext("2d");
  const scale = canvas.height / (whole.bottom - whole.top);
  const stripe = (colour, left, among) => {
    context.fillStyle = colour;
    for (const { at } of among) {
      context.fillRect(left, (at.y - ROW / 2 - whole.top) * scale, canvas.width, ROW * scale + 1.5);
    }
  };
  const isIn = (card, placement) => (card.members ?? [card.id]).some((id) => cards[id].placement === placement);
  const colours = { device: "#7dbfe8", host: "#a6497d", cpu: "#e69f00", unsupported: getComputedStyle(canvas).color };
  for (const [placement, colour] of Object.entries(colours)) {
    stripe(colour, placement === "device" ? 0 : 7, boxes.filter((card) => isIn(card, placement)));
  }
  stripe("#b33c00", 0, boxes.filter((card) => card.diverges));
}
