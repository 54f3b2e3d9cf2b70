// Draws the part of the graph that is in view, so that its size does not slow the page.

const { cards, places, edges, frames, first } = JSON.parse(byId("data").textContent);
const [WIDTH, HEIGHT, COLUMN, ROW] = [204, 52, 244, 88];
const [LEAST_ZOOM, MOST_ZOOM, LEGIBLE_ZOOM] = [0.04, 2.5, 0.3];
const [graph, scene] = [byId("graph"), byId("scene")];
const view = { x: 0, y: 0, zoom: 1 }; // the point in the middle of the screen
const marks = { chosen: null, found: null };
let painted = null;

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
  Object.assign(card, { id, reads: [], feeds: [], at: places[id] && scaled(places[id]) });
});
const boxes = cards.filter((card) => card.at);
const wires = [];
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
  const reach = frame.reach * COLUMN + WIDTH / 2 + 40;
  const [top, bottom] = [(frame.top - 0.9) * ROW, (frame.top + frame.rows - 0.4) * ROW];
  frame.area = { left: -reach, right: reach, top, bottom };
}
const whole = union(frames.map((frame) => frame.area));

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

function paintBox(card, legible) {
  const isPort = card.placement === "port";
  const classes = ["box", card.placement];
  if (card.diverges) classes.push("diverges");
  if (card === marks.chosen) classes.push("chosen");
  else if (marks.found && !marks.found.has(card)) classes.push("faded");
  const transform = `translate(${card.at.x - WIDTH / 2},${card.at.y - HEIGHT / 2})`;
  const box = add(scene, "g", { class: classes.join(" "), "data-id": card.id, transform });
  add(box, "rect", { width: WIDTH, height: HEIGHT, rx: isPort ? 16 : 5 });
  if (card === marks.chosen) {
    add(box, "rect", { class: "ring", x: -5, y: -5, width: WIDTH + 10, height: HEIGHT + 10, rx: 9 });
  }
  add(box, "title", {}, `${card.op} ${card.name}`);
  if (!legible) return;
  const where = card.partitions.length ? `device P${card.partitions[0]}` : isPort ? "" : card.placement;
  const id = isPort ? "" : `#${card.id}`;
  add(box, "text", { class: "op", x: 9, y: 16 }, cut(card.op, 25 - id.length));
  add(box, "text", { class: "where", x: WIDTH - 8, y: 16 }, id);
  add(box, "text", { x: 9, y: 31 }, cut(card.name, 28, true));
  add(box, "text", { x: 9, y: 45 }, cut(card.shape, 27 - where.length));
  add(box, "text", { class: "where", x: WIDTH - 8, y: 45 }, where);
}

function paint(area, legible) {
  scene.replaceChildren();
  for (const frame of frames.length > 1 ? frames : []) {
    if (!meets(frame.area, area)) continue;
    const { left, right, top, bottom } = frame.area;
    add(scene, "rect", { class: "frame", x: left, y: top, width: right - left, height: bottom - top, rx: 12 });
    add(scene, "text", { class: "title", x: left + 14, y: top + 24 }, frame.title);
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
  for (const card of shownBoxes) paintBox(card, legible);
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
  const colours = { device: "#7dbfe8", host: "#a6497d", cpu: "#e69f00", unsupported: "#000" };
  for (const [placement, colour] of Object.entries(colours)) {
    stripe(colour, placement === "device" ? 0 : 7, boxes.filter((card) => card.placement === placement));
  }
  stripe("#b33c00", 0, boxes.filter((card) => card.diverges));
}
