// Plots error by depth on a logarithmic scale, with a row for 0 and one for NaN and infinity.

function paintPlot(plot) {
  plot.replaceChildren();
  const [left, right, top, bottom] = [62, plot.clientWidth - 18, 46, plot.clientHeight - 34];
  const points = cards.flatMap((card) =>
    ["total", "own", "tolerance"]
      .filter((series) => (card.plot?.[series] ?? null) !== null)
      .map((series) => ({ card, series, depth: card.plot.depth, error: Number(card.plot[series]) })),
  );
  const deepest = points.reduce((most, point) => Math.max(most, point.depth), 1);
  const xOf = (depth) => left + 8 + ((right - left - 16) * depth) / deepest;

  // Of the nodes that would share a few pixels of the axis, the worst stands for all.
  const worst = new Map();
  for (const point of points) {
    const key = point.card.id === first ? point : `${point.series} ${Math.round(xOf(point.depth) / 5)}`;
    if (!(worst.get(key)?.error >= point.error)) worst.set(key, point);
  }
  const shown = [...worst.values()].sort((a, b) => a.depth - b.depth);

  const powers = shown.map((point) => Math.log10(point.error)).filter(Number.isFinite);
  const low = Math.floor(powers.reduce((a, b) => Math.min(a, b), powers[0] ?? -6));
  const high = Math.max(Math.ceil(powers.reduce((a, b) => Math.max(a, b), powers[0] ?? 0)), low + 1);
  const hasInfinite = points.some((point) => point.error === Infinity);
  const [floor, ceiling] = [bottom - 18, top + (hasInfinite ? 18 : 0)];
  const yOf = (error) => {
    if (error === 0 || error === Infinity) return error ? top : bottom;
    return floor + ((ceiling - floor) * (Math.log10(error) - low)) / (high - low);
  };
  const level = (error, label) => {
    add(plot, "line", { class: "grid", x1: left, x2: right, y1: yOf(error), y2: yOf(error) });
    add(plot, "text", { x: left - 6, y: yOf(error) + 4, "text-anchor": "end" }, label);
  };
  const symbol = (series, x, y, attributes = {}) => {
    const shape = { own: "m0,-4l4,7h-8z", total: "m-3,0a3,3 0 1 0 6,0a3,3 0 1 0 -6,0", tolerance: "m-5,0h10" }[series];
    return add(plot, "path", { class: series, d: `M${x},${y}${shape}`, ...attributes });
  };

  level(0, "0");
  if (hasInfinite) level(Infinity, "NaN, inf");
  for (let power = high; power >= low; power -= Math.ceil((high - low) / 5)) level(10 ** power, `1e${power}`);
  const unit = 10 ** Math.max(0, Math.floor(Math.log10(deepest / 8)));
  const step = unit * [1, 2, 5, 10].find((times) => deepest / (unit * times) <= 8);
  for (let depth = 0; depth <= deepest; depth += step) {
    add(plot, "text", { x: xOf(depth), y: bottom + 16, "text-anchor": "middle" }, depth);
  }
  add(plot, "text", { x: (left + right) / 2, y: bottom + 29, "text-anchor": "middle" }, "depth");
  add(plot, "text", { x: 12, y: 18, "font-weight": "bold" }, "Error, as a share of the peak");
  const keys = [["total", "so far", right - 235], ["own", "own", right - 178], ["tolerance", "tolerance for own", right - 125]];
  for (const [series, label, x] of keys) {
    symbol(series, x, 14);
    add(plot, "text", { x: x + 9, y: 18 }, label);
  }

  const [totals, owns, limits] = ["total", "own", "tolerance"].map((name) => shown.filter(({ series }) => series === name));
  add(plot, "polyline", { class: "trend", points: totals.map((p) => `${xOf(p.depth)},${yOf(p.error)}`).join(" ") });
  if (first !== null) {
    const x = xOf(cards[first].plot.depth);
    add(plot, "line", { class: "first", x1: x, x2: x, y1: top - 18, y2: bottom });
    const side = x > (left + right) / 2 ? { x: x - 5, "text-anchor": "end" } : { x: x + 5 };
    add(plot, "text", { class: "first", y: top - 9, "data-id": first, ...side }, `first divergence: node ${first}`);
  }
  for (const { card, series, depth, error } of [...limits, ...totals, ...owns]) {
    const point = symbol(series, xOf(depth), yOf(error), { "data-id": card.id });
    add(point, "title", {}, `node ${card.id} (${card.op}): ${error.toPrecision(2)}`);
  }
}
