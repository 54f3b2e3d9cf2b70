// Finds nodes. Every word must match, and the best matches come first.

const PLACEMENTS = ["device", "cpu", "host", "unsupported", "folded"];

// How well a word matches a card, with 0 the best, and why, where its row would not show that.
function match(card, word) {
  const [own, op] = [card.label.toLowerCase(), card.op.toLowerCase()];
  if (PLACEMENTS.includes(word) && own !== word) return card.placement === word && [1, `placement: ${word}`];
  if (card.isNode && `${card.id}` === word.replace(/^#/, "")) return [0];
  if (own === word || op === word) return [1];
  if (own.includes(word) || op.includes(word)) return [card.isDrawn ? 2 : 3];
  const places = [
    ["emits", card.operations.map(({ text }) => text)],
    ["in", [card.whence ?? "", ...(card.originals ?? [])]],
    ["fused with", card.name.split(";")],
    ...card.sections.map(([heading, lines]) => [`${heading.toLowerCase()}:`, lines]),
  ];
  for (const [rank, [heading, lines]] of places.entries()) {
    const line = lines.find((text) => text.toLowerCase().includes(word));
    if (line) return [4 + rank, `${heading} ${line}`];
  }
  return false;
}

// A map from each card that matches to why it does.
function matches(query) {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  const found = [];
  for (const card of cards.filter(({ members }) => !members)) {
    const each = words.map((word) => match(card, word));
    if (!each.every(Boolean)) continue;
    const why = [...new Set(each.map(([, reason]) => reason).filter(Boolean))].join("; ");
    found.push([each.reduce((sum, [rank]) => sum + rank, 0), card, why]);
  }
  return new Map(found.sort(([a], [b]) => a - b).map(([, card, why]) => [card, why]));
}

function setFound(found) {
  const panel = byId("results");
  panel.replaceChildren();
  panel.hidden = !found;
  if (found) {
    const heading = add(panel, "h3", {}, `${counted(found.size)} found `);
    add(heading, "button", { class: "link", "data-clear": "" }, "clear");
    list(panel, [...found.keys()], (card) => found.get(card));
  }
  mark({ found });
  markCurrentRow();
}

function markCurrentRow() {
  const panel = byId("results");
  const row = () => panel.querySelector(`.row[data-id="${marks.chosen?.id}"]`);
  panel.querySelector("[aria-current]")?.removeAttribute("aria-current");
  if (!marks.found?.has(marks.chosen)) return;
  if (!row()) panel.querySelector(".more").click();
  row().setAttribute("aria-current", "true");
  if (!row().matches(":hover")) scrollToRow(row()); // a clicked row stays under the pointer
}

// Scrolls the row's list, and nothing around it, just far enough to show the row.
function scrollToRow({ offsetTop, offsetHeight, parentElement: rows }) {
  rows.scrollTop = clamp(rows.scrollTop, offsetTop + offsetHeight - rows.clientHeight, offsetTop);
}
