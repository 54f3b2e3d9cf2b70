// Shows a node's card, and lists of nodes.

const FIRST_LISTED = 200;

const label = (card) => `${card.isNode ? `#${card.id} ` : ""}${card.op} ${card.label}`;

// A list takes one Tab, and the arrow keys move within it.
function list(parent, among, why = () => "") {
  const rows = add(parent, "div", { class: "rows" });
  const fill = (part) => {
    for (const card of part) {
      const attributes = { class: "link row", "data-id": card.id, title: card.name, tabindex: card === among[0] ? 0 : -1 };
      const row = add(rows, "button", attributes, label(card));
      if (why(card)) add(row, "small", {}, why(card));
    }
  };
  fill(among.slice(0, FIRST_LISTED));
  if (among.length <= FIRST_LISTED) return;
  const more = add(parent, "button", { class: "link more" }, `Show the other ${counted(among.length - FIRST_LISTED)}`);
  more.addEventListener("click", () => {
    fill(among.slice(FIRST_LISTED));
    more.remove();
  });
}

function paintCard(card) {
  const panel = byId("card");
  panel.replaceChildren();
  add(panel, "h2", {}, card.isNode ? `#${card.id} ${card.op}` : card.op);
  add(panel, "p", { id: "name" }, card.name);
  if (card.whence) add(panel, "p", {}, card.whence);
  for (const original of card.originals ?? []) add(panel, "p", {}, `From the original's ${original}`);
  if (card.placement !== "port") {
    const where = card.placement + card.partitions.map((number) => `, partition ${number}`).join("");
    add(add(panel, "p"), "span", { class: `chip ${card.placement}` }, card.summary ?? where);
  }
  if (card.members) add(panel, "button", { class: "link", "data-nodes": card.members.join() }, "Open this module");
  if (!card.isDrawn) add(panel, "p", { class: "quiet" }, "It is constant or folded, and so is not drawn.");
  for (const [heading, lines] of card.sections) {
    add(panel, "h3", {}, heading);
    const items = add(panel, "ul");
    for (const line of lines) add(items, "li", {}, line);
    if (heading === "Output shapes") paintOperations(panel, card);
  }
  const called = frames.filter((frame) => card.calls.includes(frame.index));
  if (called.length) add(panel, "h3", {}, "Calls");
  for (const frame of called) {
    add(panel, "button", { class: "link row", "data-frame": frames.indexOf(frame) }, frame.title);
  }
  const callers = frames.find((frame) => frame.index === card.subgraph)?.callers.map((id) => cards[id]) ?? [];
  for (const [heading, among] of [["Reads from", card.reads], ["Feeds", card.feeds], ["Called by", callers]]) {
    if (!among.length) continue;
    add(panel, "h3", {}, heading);
    list(panel, among);
  }
}

function paintOperations(panel, card) {
  if (!card.operations.length) return;
  add(panel, "h3", {}, "Emitted operations");
  const items = add(panel, "ul");
  for (const { text, owners } of card.operations) {
    const item = add(items, "li", {}, text);
    if (owners.length < 2) continue;
    item.append(", shared by ");
    add(item, "button", { class: "link", "data-nodes": owners.join() }, `${counted(owners.length)} nodes`);
  }
}
