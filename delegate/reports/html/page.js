// Answers the mouse and the keyboard: moving about, searching, and a node's card.

const MOST_LISTED = 200;
const search = byId("search");

function list(parent, among) {
  for (const card of among.slice(0, MOST_LISTED)) {
    const label = `${card.placement === "port" ? "" : `#${card.id} `}${card.op} ${card.name}`;
    add(parent, "button", { class: "link row", "data-id": card.id, title: label }, label);
  }
  if (among.length > MOST_LISTED) add(parent, "p", { class: "quiet" }, `and ${among.length - MOST_LISTED} more`);
}

function choose(card) {
  const panel = byId("card");
  panel.replaceChildren();
  add(panel, "h2", {}, card.placement === "port" ? card.op : `#${card.id} ${card.op}`);
  add(panel, "p", { id: "name" }, card.name);
  for (const original of card.originals ?? []) add(panel, "p", {}, `From the original's ${original}`);
  if (card.placement !== "port") {
    const where = card.placement + card.partitions.map((number) => `, partition ${number}`).join("");
    add(add(panel, "p"), "span", { class: `chip ${card.placement}` }, where);
  }
  if (!card.at) add(panel, "p", { class: "quiet" }, "It is constant or folded, and so is not drawn.");
  for (const [heading, lines] of card.sections) {
    add(panel, "h3", {}, heading);
    const items = add(panel, "ul");
    for (const line of lines) add(items, "li", {}, line);
  }
  const called = frames.filter((frame) => card.calls.includes(frame.index));
  if (called.length) add(panel, "h3", {}, "Calls");
  for (const frame of called) {
    add(panel, "button", { class: "link row", "data-frame": frames.indexOf(frame) }, frame.title);
  }
  for (const [heading, among] of [["Reads from", card.reads], ["Feeds", card.feeds]]) {
    if (among.length) add(panel, "h3", {}, heading);
    list(panel, among);
  }
  mark({ chosen: card });
}

function goTo(card) {
  const at = card.at ?? card.feeds.find((reader) => reader.at)?.at;
  if (at) show({ ...at, zoom: Math.max(view.zoom, 0.8) });
  choose(card);
}

function setFound(found) {
  const panel = byId("results");
  panel.replaceChildren();
  panel.hidden = !found;
  if (found) {
    const heading = add(panel, "h3", {}, `${found.length.toLocaleString("en")} found `);
    add(heading, "button", { class: "link", "data-clear": "" }, "clear");
    list(add(panel, "div"), found);
  }
  mark({ found: found && new Set(found) });
}

function clear() {
  search.value = "";
  setFound(null);
}

// Whole ids, names and ops come before parts of them. Failing those, the cards are searched.
function matches(query) {
  const has = (text) => text.toLowerCase().includes(query);
  const byNumber = cards.filter((card) => card.placement !== "port" && `${card.id}` === query.replace(/^#/, ""));
  const exact = cards.filter((card) => [card.name, card.op, card.placement].some((t) => t.toLowerCase() === query));
  const partly = cards.filter((card) => has(card.name) || has(card.op));
  const named = [...new Set([...byNumber, ...exact, ...partly.filter((card) => card.at), ...partly])];
  return named.length ? named : cards.filter((card) => card.sections.some(([, lines]) => lines.some(has)));
}

search.addEventListener("input", () => {
  const query = search.value.trim().toLowerCase();
  setFound(query ? matches(query) : null);
});
search.addEventListener("keydown", (event) => {
  const found = [...(marks.found ?? [])];
  if (event.key !== "Enter" || !found.length) return;
  const position = found.indexOf(marks.chosen);
  goTo(found.at(event.shiftKey ? Math.max(position, 0) - 1 : (position + 1) % found.length));
});

let dragged = 0;
document.addEventListener("click", ({ target }) => {
  const { id, nodes, frame, clear: clears } = target.closest("[data-id], button")?.dataset ?? {};
  if (id && graph.contains(target)) {
    if (dragged < 5) choose(cards[id]);
  } else if (id) goTo(cards[id]);
  else if (frame) fit(frames[frame].area, 0.7);
  else if (clears === "") clear();
  else if (nodes) {
    const found = nodes.split(",").map((each) => cards[each]);
    search.value = "";
    setFound(found);
    goTo(found.find((card) => card.at) ?? found[0]);
  }
});

function onDrag(element, move) {
  element.addEventListener("pointerdown", (down) => {
    const ended = new AbortController();
    const options = { signal: ended.signal };
    let last = down;
    const follow = (event) => {
      if (event.pointerId !== down.pointerId) return;
      move(event, event.clientX - last.clientX, event.clientY - last.clientY);
      last = event;
    };
    dragged = 0;
    follow(down);
    addEventListener("pointermove", follow, options);
    for (const end of ["pointerup", "pointercancel"]) addEventListener(end, () => ended.abort(), options);
  });
}

const pan = (dx, dy) => show({ x: view.x + dx / view.zoom, y: view.y + dy / view.zoom });

// The point that is (dx, dy) from the middle of the screen stays where it is.
function zoomBy(factor, dx = 0, dy = 0) {
  const zoom = clamp(view.zoom * factor, LEAST_ZOOM, MOST_ZOOM);
  const shift = 1 / view.zoom - 1 / zoom;
  show({ zoom, x: view.x + dx * shift, y: view.y + dy * shift });
}

onDrag(graph, (_, dx, dy) => {
  dragged += Math.abs(dx) + Math.abs(dy);
  pan(-dx, -dy);
});
onDrag(byId("overview"), ({ clientY }) => {
  const { top, height } = byId("overview").getBoundingClientRect();
  const y = whole.top + ((clientY - top) / height) * (whole.bottom - whole.top);
  const distance = ({ at }) => Math.abs(at.y - y) * 100 + Math.abs(at.x - view.x);
  const nearest = boxes.reduce((a, b) => (distance(b) < distance(a) ? b : a), boxes[0]);
  const isAside = nearest && Math.abs(nearest.at.x - view.x) * view.zoom > graph.clientWidth / 2;
  show({ y, x: isAside ? nearest.at.x : view.x });
});
graph.addEventListener("wheel", (event) => {
  event.preventDefault();
  if (!event.ctrlKey && !event.metaKey) return pan(event.deltaX, event.deltaY);
  const { left, top, width, height } = graph.getBoundingClientRect();
  const factor = Math.exp(-clamp(event.deltaY, -30, 30) / 100);
  zoomBy(factor, event.clientX - left - width / 2, event.clientY - top - height / 2);
});
graph.addEventListener("keydown", ({ key }) => {
  const step = { ArrowLeft: [-80, 0], ArrowRight: [80, 0], ArrowUp: [0, -80], ArrowDown: [0, 80] }[key];
  if (step) pan(...step);
});
addEventListener("keydown", ({ key }) => key === "Escape" && clear());
byId("in").addEventListener("click", () => zoomBy(1.4));
byId("out").addEventListener("click", () => zoomBy(1 / 1.4));
byId("fit").addEventListener("click", () => fit(whole, LEAST_ZOOM));

const subgraphs = byId("subgraphs");
for (const frame of frames) add(subgraphs, "option", {}, frame.title);
subgraphs.hidden = frames.length < 2;
subgraphs.addEventListener("change", () => fit(frames[subgraphs.selectedIndex].area, 0.7));
byId("far").hidden = !wires.some((wire) => wire.far);

function resized() {
  paintOverview();
  if (byId("plot")) paintPlot(byId("plot"));
  show();
}

addEventListener("resize", resized);
fit(whole, 0.7);
resized();
if (first !== null) goTo(cards[first]);
