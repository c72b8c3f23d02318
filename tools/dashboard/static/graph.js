// The wait graph, drawn at the places that the plan gives.

const NODE = { width: 140, height: 44 };
const SQUEEZE = { least: 0.6, scale: 0.8, cell: 160, gap: 8 }; // a phone narrows the plan until it fits at this scale
const PHONE = matchMedia("(max-width: 600px)");
const MARGIN = 14;
const SCALE = { least: 0.85, most: 1.1, tallest: 640 }; // below the least, names cannot be read
const LEAST_OF_A_PAIR = 0.66; // runs side by side are there to be seen whole
const CROWDED = 16; // with more plain arrows than this, they fade until a node is pointed at
const BENDS = [14, 34, 66, 98, -50, -82, 130]; // a bend and its opposite would coincide
const LAYERS = ["plain", "bystander", "knot", "recovery", "interlock", "victim"];

const LEGEND = [
  ["plain", "waits for"],
  ["plain presumed", "presumed wait"],
  ["knot", "in a knot"],
  ["bystander", "waits behind a knot"],
  ["victim", "victim"],
  ["recovery", "recovery waits for"],
  ["interlock", "interlock"],
];

function waitsPanel() {
  const stage = html("div", {
    class: "stage",
    onpointerover: ({ target }) => pointAt(target.closest(".node")?.dataset.id),
    onpointerleave: ({ pointerType }) => pointerType === "touch" || pointAt(undefined),
  });
  const note = html("p", { class: "soft" });
  const zoom = html("button", { class: "control soft", onclick: () => { isFlipped = !isFlipped; redraw(); centreOnKnot(); } });
  const key = legend(LEGEND.map(([kind, name]) => [
    svg("svg", { width: 36, height: 20, viewBox: "0 0 47 26", "aria-hidden": true },
      arrow(kind, [[0, 13], [23, 13], [46, 13]], {})),
    name,
  ]));
  const element = html("section", { class: "waits" }, heading("Who waits for whom", "", zoom), stage, note, key);
  let isFlipped = false;
  let frame, pointedAt, shown, isSqueezed;
  const isOverview = () => PHONE.matches !== isFlipped;

  function pointAt(id) {
    pointedAt = id;
    for (const link of stage.querySelectorAll(".link")) {
      link.classList.toggle("lit", link.dataset.source === id || link.dataset.target === id);
    }
  }

  /** A large picture scrolls so that names stay readable, but on a phone it begins whole. */
  function fit() {
    const drawing = stage.querySelector("svg");
    zoom.hidden = !drawing;
    if (!drawing) return;
    const { width, height } = drawing.viewBox.baseVal;
    const article = element.parentElement;
    article.classList.toggle("wide", SCALE.least * width > article.clientWidth / 2 - 40);
    const across = stage.clientWidth / width;
    const snug = Math.min(SCALE.most, across, SCALE.tallest / height);
    const isWhole = snug >= (article.closest(".pair") ? LEAST_OF_A_PAIR : SCALE.least);
    const scale = isOverview() || isWhole ? snug : SCALE.least;
    drawing.setAttribute("width", Math.floor(scale * width));
    drawing.setAttribute("height", Math.floor(scale * height));
    zoom.hidden = isWhole && !(PHONE.matches && (isSqueezed || isFlipped));
    zoom.textContent = isOverview() ? "Enlarge" : "Fit";
  }

  function redraw() {
    const { graph, plan } = shown;
    const boxes = Object.values(plan.boxes);
    const width = Math.max(...boxes.map((box) => box.x + box.width)) - Math.min(...boxes.map((box) => box.x));
    const share = (stage.clientWidth / SQUEEZE.scale - 2 * MARGIN) / width;
    isSqueezed = PHONE.matches && isOverview() && boxes.length > 0 && share < 1;
    draw(graph, isSqueezed ? squeezed(plan, Math.max(SQUEEZE.least, share)) : { ...plan, node: NODE });
    fit();
  }
  addEventListener("resize", redraw);

  /** The frame holds all that is drawn. While the boxes stay it only grows, so nothing shakes. */
  function reframe(drawing, boxes) {
    const { x, y, width, height } = drawing.getBBox();
    const edges = [x - MARGIN, y - MARGIN, x + width + MARGIN, y + height + MARGIN];
    const former = frame?.boxes === JSON.stringify(boxes) ? frame.edges : edges;
    frame = { boxes: JSON.stringify(boxes), edges: edges.map((edge, side) => Math[side < 2 ? "min" : "max"](edge, former[side])) };
    const [left, top, right, bottom] = frame.edges;
    drawing.setAttribute("viewBox", `${left} ${top} ${right - left} ${bottom - top}`);
  }

  const draw = onChange((graph, plan) => {
    const { scrollLeft, scrollTop } = stage;
    const drawing = graph.domains.length ? picture(graph, plan) : null;
    const old = stage.querySelector("svg");
    if (drawing && old) old.replaceChildren(...drawing.children); // so it keeps its size while it is measured
    else stage.replaceChildren(drawing ?? html("p", { class: "empty" }, "No actor waits for another."));
    if (drawing) reframe(old ?? drawing, plan.boxes);
    const isCrowded = graph.links.filter((link) => link.role === "plain").length > CROWDED;
    stage.classList.toggle("crowded", isCrowded);
    pointAt(pointedAt);
    note.textContent = [
      isCrowded && "Point at an actor to pick out its arrows.",
      graph.links_omitted && `${whole(graph.links_omitted)} more arrows are not drawn.`,
    ].filter(Boolean).join(" ");
    fit();
    if (old) stage.scrollTo(scrollLeft, scrollTop);
    else centreOnKnot();
  });

  function centreOnKnot() {
    const part = stage.querySelector(".link.victim") ?? stage.querySelector(".node.knot");
    if (!part) return;
    const [inner, outer] = [part.getBoundingClientRect(), stage.getBoundingClientRect()];
    stage.scrollBy(inner.x + inner.width / 2 - outer.x - outer.width / 2, inner.y + inner.height / 2 - outer.y - outer.height / 2);
  }

  function reveal() {
    centreOnKnot();
    element.scrollIntoView({ block: "nearest" });
  }

  function show(run, moment) {
    shown = moment;
    redraw();
  }
  return { element, reveal, show };
}

/** Narrower nodes that stand closer keep their names larger than shrinking the whole would. */
function squeezed({ boxes, places }, squeeze) {
  const width = Math.min(NODE.width, squeeze * SQUEEZE.cell - SQUEEZE.gap);
  const each = (table, change) => Object.fromEntries(Object.entries(table).map(([name, value]) => [name, change(value)]));
  return {
    boxes: each(boxes, (box) => ({ ...box, x: squeeze * box.x, width: squeeze * box.width })),
    places: each(places, ([x, y]) => [squeeze * x, y]),
    node: { ...NODE, width },
  };
}

function picture(graph, plan) {
  const boxes = Object.values(plan.boxes);
  const [left, top] = ["x", "y"].map((axis) => Math.min(...boxes.map((box) => box[axis])));
  const right = Math.max(...boxes.map((box) => box.x + box.width));
  const bottom = Math.max(...boxes.map((box) => box.y + box.height));
  const isInside = ([x, y]) => x >= left && x <= right && y >= top && y <= bottom;
  const links = graph.links.toSorted((a, b) => LAYERS.indexOf(a.role) - LAYERS.indexOf(b.role));
  // A scene also has boxes for domains that this moment knows nothing of, as in other processes.
  const isIdle = (name) => graph.domains.includes(name) && !graph.nodes.some((node) => node.domain === name);
  const names = graph.nodes.map((node) => node.label);
  const routes = new Map(links.map((link) => [link, route(link, plan, isInside)]));
  const drawn = (link) => arrow(`${link.role}${link.presumed ? " presumed" : ""}`, routes.get(link), link,
    link.role === "victim" ? clearSpot(link.label, midpoint(routes.get(link)), plan, [...routes.values()].flat()) : undefined);
  return svg("svg", { role: "img", "aria-label": "Who waits for whom" },
    Object.entries(plan.boxes).map(([name, box]) => domainBox(name, box, isIdle(name), Object.keys(plan.boxes))),
    links.filter((link) => link.role !== "victim").map(drawn),
    graph.nodes.map((node) => nodeBox(node, plan.places[node.id], plan.node, names)),
    links.filter((link) => link.role === "victim").map(drawn));
}

const ruler = document.createElement("canvas").getContext("2d");

function widthOf(text, font) {
  ruler.font = `${font} ${getComputedStyle(document.body).fontFamily}`;
  return ruler.measureText(text).width;
}

const fits = (text, width, font) => widthOf(text, font) <= width;

/** Keeps a name's beginning, and the part where it differs from the name that is most like it. */
function shortened(name, others, width, font) {
  if (fits(name, width, font)) return name;
  const letters = [...name];
  const sharedWith = (other) => (letters.findIndex((letter, at) => letter !== other[at]) + 1 || letters.length) - 1;
  const shared = Math.max(0, ...others.filter((other) => other !== name).map((other) => sharedWith([...other])));
  for (let keep = Math.min(letters.length - 1, 40); ; keep--) {
    const head = Math.floor(keep / 3);
    const last = letters.length - (keep - head);
    const from = shared < head ? last : Math.max(head, Math.min(last, shared - Math.floor((keep - head) / 2)));
    const part = letters.slice(from, from + keep - head).join("");
    const text = `${letters.slice(0, head).join("")}${from > head ? "…" : ""}${part}${from < last ? "…" : ""}`;
    if (keep <= 3 || fits(text, width, font)) return text;
  }
}

function domainBox(name, { x, y, width, height, label_below }, isIdle, names) {
  return svg("g", { class: "domain" },
    svg("title", {}, name),
    svg("rect", { x, y, width, height, rx: 12 }),
    svg("text", { x: x + 14, y: y + (label_below ? height - 12 : 22) },
      shortened(name, names, width - 28, "700 15px")),
    isIdle && svg("text", { class: "idle", x: x + width / 2, y: y + height / 2 + 5 }, "no waits"));
}

function nodeBox(node, [x, y], { width, height }, names) {
  // Of "3 busy · 1,024 queued" the queue's length matters more, and of "stuck for 3 min" that it is stuck.
  const brief = node.detail.split(" · ").at(-1);
  const detail = [node.detail, brief, brief.split(" ")[0]].find((text) => fits(text, width - 4, "13px")) ?? "";
  const rx = node.kind === "recovery" ? height / 2 : 7;
  const card = (shift) => svg("rect", { x: shift - width / 2, y: shift - height / 2, width, height, rx });
  return svg("g", { class: `node ${node.kind} ${node.role}`, "data-id": node.id, transform: `translate(${x} ${y})` },
    svg("title", {}, node.hint),
    node.kind === "crowd" ? [card(7), card(3.5)] : [],
    card(0),
    svg("text", { y: node.detail ? -2 : 5 }, shortened(node.label, names, width - 8, "600 15px")),
    svg("text", { y: 14, class: "detail" }, detail));
}

const along = ([from, via, to], t) =>
  [0, 1].map((axis) => (1 - t) ** 2 * from[axis] + 2 * t * (1 - t) * via[axis] + t ** 2 * to[axis]);

const midpoint = (points) => points[Math.floor(points.length / 2)];

const isNear = ([x, y], [centreX, centreY], { width, height }) =>
  Math.abs(x - centreX) < width / 2 + 3 && Math.abs(y - centreY) < height / 2 + 3;

/** Where a label goes beside a victim's cross: off the nodes above all, then off boxes' edges and arrows. */
function clearSpot(label, [x, y], { places, boxes, node }, arrows) {
  const size = { width: widthOf(label, "700 13px"), height: 14 };
  const grown = ({ width, height }, sign = 1) => ({ width: width + sign * size.width, height: height + sign * size.height });
  const cost = (spot) => {
    const onNodes = Object.values(places).filter((place) => isNear(spot, place, grown(node)));
    const onEdges = Object.values(boxes).filter((box) => {
      const centre = [box.x + box.width / 2, box.y + box.height / 2];
      const isOnName = isNear(spot, [box.x + 44, box.y + (box.label_below ? box.height - 17 : 17)], grown({ width: 60, height: 14 }));
      return isOnName || (isNear(spot, centre, grown(box)) && !isNear(spot, centre, grown(box, -1.3)));
    });
    const onArrows = arrows.some((point) => isNear(point, spot, size));
    return 1000 * onNodes.length + 60 * onEdges.length + 90 * onArrows + Math.hypot(spot[0] - x, spot[1] - y);
  };
  const aside = size.width / 2 + 16;
  const spots = [0, -aside, aside].flatMap((across) =>
    [0, -10, 10, -21, 21, -36, 36].filter((down) => across || Math.abs(down) > 20).map((down) => [x + across, y + down]));
  return spots.reduce((best, spot) => (cost(spot) < cost(best) ? spot : best));
}

/** Points on a curve between two nodes. It bends to its left, so a wait and its answer part. */
function route(link, { places, node }, isInside) {
  const touches = (point, place) => isNear(point, place, node);
  const [from, to] = [places[link.source], places[link.target]];
  if (from === to) {
    const [x, y] = [from[0] + node.width / 2 - 28, from[1] - node.height / 2];
    return Array.from({ length: 17 }, (_, step) =>
      [x - 20 * Math.cos(step * Math.PI / 16), y - 24 * Math.sin(step * Math.PI / 16)]);
  }
  const others = Object.values(places).filter((place) => place !== from && place !== to);
  const [across, down] = [to[0] - from[0], to[1] - from[1]];
  const length = Math.hypot(across, down);
  const least = length < node.width + 40 && !down ? 44 : 0; // neighbours in a row have no room between them
  const curves = BENDS.map((bend) => {
    const reach = 2 * (bend + Math.sign(bend) * least / 2) / length;
    const via = [(from[0] + to[0]) / 2 + down * reach, (from[1] + to[1]) / 2 - across * reach];
    const points = Array.from({ length: 97 }, (_, step) => along([from, via, to], step / 96))
      .filter((point) => !touches(point, from) && !touches(point, to));
    const hits = points.filter((point) => !isInside(point) || others.some((place) => touches(point, place))).length;
    return { points, cost: hits + Math.abs(bend) / 20 };
  });
  return curves.reduce((best, curve) => (curve.cost < best.cost ? curve : best)).points;
}

function arrow(kind, points, { label, hint, source = "", target = "" }, labelAt = midpoint(points)) {
  const doubled = kind === "recovery" || kind === "interlock";
  const size = kind === "interlock" ? 17 : doubled ? 12 : 10;
  const tip = points.at(-1);
  const back = points.findLast((point) => Math.hypot(point[0] - tip[0], point[1] - tip[1]) >= size) ?? points[0];
  const angle = Math.atan2(tip[1] - back[1], tip[0] - back[0]);
  const neck = [tip[0] - size * Math.cos(angle), tip[1] - size * Math.sin(angle)];
  const shaft = `M${[...points.slice(0, points.indexOf(back) + 1), neck].join(" L")}`;
  const [x, y] = midpoint(points);
  const isVictim = kind.startsWith("victim");
  const wing = size * (doubled ? 0.6 : 0.42);
  return svg("g", { class: `link ${kind}`, "data-source": source, "data-target": target },
    hint && [svg("title", {}, hint), svg("path", { class: "reach", d: shaft })],
    svg("path", { class: "line", d: shaft }),
    doubled && svg("path", { class: "core", d: shaft }),
    svg("path", {
      class: "head",
      d: `M0,0 L${-size},${wing} V${-wing} Z`,
      transform: `translate(${tip}) rotate(${angle * 180 / Math.PI})`,
    }),
    isVictim && svg("circle", { class: "badge", cx: x, cy: y, r: 10 }),
    isVictim && svg("path", { class: "cross", d: `M${x - 4},${y - 4} l8,8 m0,-8 l-8,8` }),
    label && svg("text", { x: labelAt[0], y: labelAt[1] }, label));
}
