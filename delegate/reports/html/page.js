// Answers the mouse, the fingers and the keyboard, and keeps what is shown in the URL.

const [search, fold, colour] = ["search", "fold", "colour"].map(byId);
const hint = [...byId("card").children];

function remember(how) {
  const shown = { node: marks.chosen?.id ?? "", q: search.value, fold: fold.selectedIndex || "", colour: colour.value };
  const hash = `#${new URLSearchParams(Object.entries(shown).filter(([, value]) => value !== ""))}`;
  if (hash !== (location.hash || "#")) history[how](null, "", hash);
}

function recall() {
  const saved = new URLSearchParams(location.hash.slice(1));
  const card = cards[saved.has("node") ? Number(saved.get("node")) : first];
  search.value = saved.get("q") ?? "";
  colour.value = [...colour.options].find(({ value }) => value === saved.get("colour"))?.value ?? "";
  setFold(drawings[Number(saved.get("fold"))] ? Number(saved.get("fold")) : 0);
  recolour();
  find();
  if (card) return reveal(card);
  byId("card").replaceChildren(...hint);
  mark({ chosen: null });
}

function setFold(level) {
  fold.selectedIndex = level;
  useDrawing(drawings[level]);
  byId("far").hidden = !wires.some((wire) => wire.far);
  byId("mixed").hidden = !boxes.some((card) => card.placement === "mixed");
  fit(whole, 0.7);
  paintOverview();
}

function recolour() {
  byId("scale").hidden = !colour.value;
  mark({ colour: colour.value });
}

function select(card) {
  paintCard(card);
  mark({ chosen: card, focused: card });
  markCurrentRow();
}

function reveal(card) {
  if (card.isDrawn && !card.at) setFold(drawings.findIndex(({ places }) => places[card.id]));
  const at = card.at ?? card.feeds.find((reader) => reader.at)?.at;
  const zoom = Math.max(view.zoom, 0.8);
  if (at) show({ x: at.x + (card.operations.length ? 100 : 0), y: at.y, zoom });
  select(card);
}

function goTo(card, how = reveal) {
  how(card);
  remember("pushState");
}

const find = () => setFound(search.value.trim() ? matches(search.value) : null);

function clear() {
  search.value = "";
  find();
  remember("replaceState");
}

function showAmong(found) {
  search.value = "";
  setFound(found);
  goTo([...found.keys()].find((card) => card.isDrawn) ?? found.keys().next().value);
}

function ranking() {
  const costed = cards.filter((card) => card.isNode && card.cost).sort((a, b) => b.cost - a.cost);
  const sum = costed.reduce((a, card) => a + card.cost, 0);
  return new Map(costed.map((card) => [card, `${((100 * card.cost) / sum).toFixed(1)}% of the cost`]));
}

search.addEventListener("input", () => {
  find();
  remember("replaceState");
});
search.addEventListener("keydown", (event) => {
  const found = [...(marks.found?.keys() ?? [])];
  if (event.key !== "Enter" || !found.length) return;
  const position = found.indexOf(marks.chosen);
  goTo(found.at(event.shiftKey ? Math.max(position, 0) - 1 : (position + 1) % found.length));
});

let dragged = 0;
document.addEventListener("click", ({ target, detail: clicks }) => {
  if (clicks > 1) return; // the first click of a double click may have put another link under the pointer
  const { id, nodes, frame, ranked, clear: clears } = target.closest("[data-id], [data-nodes], button")?.dataset ?? {};
  const [isAdvice, isInCard] = ["findings", "card"].map((name) => byId(name).contains(target));
  if (graph.contains(target) && dragged >= 5) return;
  if (id) goTo(cards[id], target.closest(".box") ? select : reveal);
  else if (nodes) showAmong(new Map(nodes.split(",").map((each) => [cards[each], ""])));
  else if (ranked === "") showAmong(ranking());
  else if (frame) return fit(frames[frame].area, 0.7);
  else return clears === "" && clear();
  if (isAdvice || isInCard) byId("card").focus({ preventScroll: true });
  if (isAdvice) document.querySelector("main").scrollIntoView({ block: "start" }); // on a narrow screen it is below
});
byId("side").addEventListener("keydown", (event) => {
  const next = { ArrowDown: event.target.nextElementSibling, ArrowUp: event.target.previousElementSibling }[event.key];
  if (!next?.matches(".rows .row")) return;
  event.preventDefault();
  next.focus();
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

// One finger drags. With two, the distance between them zooms.
const fingers = new Map();
onDrag(graph, ({ pointerId, clientX: x, clientY: y }, dx, dy) => {
  fingers.set(pointerId, { x, y });
  dragged += Math.abs(dx) + Math.abs(dy);
  pan(-dx / fingers.size, -dy / fingers.size);
  const other = [...fingers].find(([id]) => id !== pointerId)?.[1];
  if (!other) return;
  const [now, before] = [Math.hypot(x - other.x, y - other.y), Math.hypot(x - dx - other.x, y - dy - other.y)];
  const { left, top, width, height } = graph.getBoundingClientRect();
  if (now && before) zoomBy(now / before, (x + other.x) / 2 - left - width / 2, (y + other.y) / 2 - top - height / 2);
});
for (const end of ["pointerup", "pointercancel"]) addEventListener(end, ({ pointerId }) => fingers.delete(pointerId));
onDrag(byId("overview"), ({ clientY }) => {
  const { top, height } = byId("overview").getBoundingClientRect();
  const y = whole.top + ((clientY - top) / height) * (whole.bottom - whole.top);
  const box = nearest(boxes, { x: view.x, y });
  const isAside = box && Math.abs(box.at.x - view.x) * view.zoom > graph.clientWidth / 2;
  show({ y, x: isAside ? box.at.x : view.x });
});
graph.addEventListener("wheel", (event) => {
  event.preventDefault();
  if (!event.ctrlKey && !event.metaKey) return pan(event.deltaX, event.deltaY);
  const { left, top, width, height } = graph.getBoundingClientRect();
  const factor = Math.exp(-clamp(event.deltaY, -30, 30) / 100);
  zoomBy(factor, event.clientX - left - width / 2, event.clientY - top - height / 2);
});

function nearest(among, { x, y }) {
  const distance = ({ at }) => Math.hypot(at.x - x, (at.y - y) * 3);
  return among.reduce((a, b) => (distance(b) < distance(a) ? b : a), among[0]);
}

graph.addEventListener("focus", () => {
  if (!graph.matches(":focus-visible")) return;
  const screen = around(view, graph.clientWidth / 2 / view.zoom, graph.clientHeight / 2 / view.zoom);
  if (!(marks.focused?.at && meets(around(marks.focused.at, 1, 1), screen))) mark({ focused: nearest(boxes, view) });
});
graph.addEventListener("keydown", (event) => {
  const from = marks.focused?.at ? marks.focused : nearest(boxes, view);
  const [dx, dy] = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] }[event.key] ?? [];
  if (!from || (dx === undefined && event.key !== "Enter")) return;
  event.preventDefault();
  if (event.key === "Enter") {
    goTo(from, select);
    return byId("card").focus();
  }
  const next = nearest(boxes.filter(({ at }) => (at.x - from.at.x) * dx + (at.y - from.at.y) * dy > 1), from.at) ?? from;
  show(next.at);
  mark({ focused: next });
});
addEventListener("keydown", ({ key, target }) => key === "Escape" && (byId("card").contains(target) ? graph.focus() : clear()));
byId("in").addEventListener("click", () => zoomBy(1.4));
byId("out").addEventListener("click", () => zoomBy(1 / 1.4));
byId("fit").addEventListener("click", () => fit(whole, LEAST_ZOOM));

const subgraphs = byId("subgraphs");
for (const frame of data.frames) add(subgraphs, "option", {}, frame.title);
subgraphs.hidden = data.frames.length < 2;
subgraphs.addEventListener("change", () => fit(frames[subgraphs.selectedIndex].area, 0.7));
for (const { places } of data.folded) add(fold, "option", {}, `Modules: ${counted(Object.keys(places).length)} boxes`);
fold.hidden = !data.folded.length;
fold.addEventListener("change", () => {
  setFold(fold.selectedIndex);
  mark({ chosen: null });
  remember("pushState");
});
colour.addEventListener("change", () => {
  recolour();
  remember("replaceState");
});

function resized() {
  paintOverview();
  if (byId("plot")) paintPlot(byId("plot"));
  show();
}

addEventListener("resize", resized);
addEventListener("popstate", recall);
recall();
resized();
