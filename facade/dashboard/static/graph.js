// The wait graph, drawn at the places that the plan gives.

const NODE = { width: 124, height: 44 };
const MARGIN = 14;
const SCALE = { most: 1.15, tallest: 640 };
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
  const stage = html("div", { class: "stage" });
  const note = html("p", { class: "caveats" });
  const zoom = html("button", { class: "control soft", onclick: () => { enlarged = !enlarged; fit(); } });
  const key = legend(LEGEND.map(([kind, name]) => [
    svg("svg", { width: 36, height: 20, viewBox: "0 0 47 26", "aria-hidden": true },
      arrow(kind, [[0, 13], [23, 13], [46, 13]], "")),
    name,
  ]));
  const element = html("section", { class: "waits" }, heading("Who waits for whom", "", zoom), stage, note, key);
  let enlarged = false;

  function fit() {
    const drawing = stage.querySelector("svg");
    zoom.hidden = !drawing;
    if (!drawing) return;
    const { width, height } = drawing.viewBox.baseVal;
    const snug = Math.min(SCALE.most, stage.clientWidth / width, SCALE.tallest / height);
    const scale = enlarged ? Math.max(1, snug) : snug;
    drawing.setAttribute("width", Math.floor(scale * width));
    drawing.setAttribute("height", Math.floor(scale * height));
    zoom.hidden = snug > 0.8;
    zoom.textContent = enlarged ? "Fit" : "Enlarge";
  }
  addEventListener("resize", fit);

  const draw = onChange((graph, plan, sentence) => {
    stage.replaceChildren(graph.domains.length
      ? picture(graph, plan, sentence)
      : html("p", { class: "empty" }, "No actor waits for another."));
    note.textContent = graph.links_omitted ? `${whole(graph.links_omitted)} more arrows are not drawn.` : "";
    fit();
  });
  return {
    element,
    show: (run, moment) => draw(moment.graph, run.plans[moment.scene], moment.headline),
  };
}

function picture(graph, plan, label) {
  const boxes = Object.values(plan.boxes);
  const [left, top] = ["x", "y"].map((axis) => Math.min(...boxes.map((box) => box[axis])) - MARGIN);
  const width = Math.max(...boxes.map((box) => box.x + box.width)) + MARGIN - left;
  const height = Math.max(...boxes.map((box) => box.y + box.height)) + MARGIN - top;
  const links = graph.links.toSorted((a, b) => LAYERS.indexOf(a.role) - LAYERS.indexOf(b.role));
  // A scene also has boxes for domains that this moment knows nothing of, as in other processes.
  const isIdle = (name) => graph.domains.includes(name) && !graph.nodes.some((node) => node.domain === name);
  return svg("svg", { viewBox: `${left} ${top} ${width} ${height}`, role: "img", "aria-label": label },
    Object.entries(plan.boxes).map(([name, box]) => domainBox(name, box, isIdle(name))),
    links.map((link) => arrow(
      `${link.role}${link.presumed ? " presumed" : ""}`, route(link, plan.places), link.label, link.hint)),
    graph.nodes.map((node) => nodeBox(node, plan.places[node.id])));
}

const ruler = document.createElement("canvas").getContext("2d");

/** Cuts from the middle, since names often differ only at their ends. */
function shortened(text, width, size) {
  ruler.font = `600 ${size}px ${getComputedStyle(document.body).fontFamily}`;
  const letters = [...text];
  for (let keep = Math.min(letters.length, 60); keep > 2 && ruler.measureText(text).width > width; keep--) {
    text = `${letters.slice(0, Math.ceil(keep / 2)).join("")}…${letters.slice(-Math.floor(keep / 2)).join("")}`;
  }
  return text;
}

function domainBox(name, { x, y, width, height, label_below }, isIdle) {
  return svg("g", { class: "domain" },
    svg("title", {}, name),
    svg("rect", { x, y, width, height, rx: 12 }),
    svg("text", { x: x + 14, y: y + (label_below ? height - 12 : 22) },
      shortened(name, width - 28, 14)),
    isIdle && svg("text", { class: "idle", x: x + width / 2, y: y + height / 2 + 5 }, "no waits"));
}

function nodeBox(node, [x, y]) {
  const { width, height } = NODE;
  const rx = node.kind === "recovery" ? height / 2 : 7;
  const card = (shift) => svg("rect", { x: shift - width / 2, y: shift - height / 2, width, height, rx });
  return svg("g", { class: `node ${node.kind} ${node.role}`, transform: `translate(${x} ${y})` },
    svg("title", {}, node.hint),
    node.kind === "crowd" ? [card(7), card(3.5)] : [],
    card(0),
    svg("text", { y: node.detail ? -2 : 5 }, shortened(node.label, width - 8, 15)),
    svg("text", { y: 14, class: "detail" }, shortened(node.detail, width + 4, 12)));
}

const along = ([from, via, to], t) =>
  [0, 1].map((axis) => (1 - t) ** 2 * from[axis] + 2 * t * (1 - t) * via[axis] + t ** 2 * to[axis]);

const touches = ([x, y], [centreX, centreY]) =>
  Math.abs(x - centreX) < NODE.width / 2 + 3 && Math.abs(y - centreY) < NODE.height / 2 + 3;

/** Points on a curve between two nodes. It bends to its left, so a wait and its answer part. */
function route(link, places) {
  const [from, to] = [places[link.source], places[link.target]];
  if (from === to) {
    const [x, y] = [from[0] + NODE.width / 2 - 28, from[1] - NODE.height / 2];
    return Array.from({ length: 17 }, (_, step) =>
      [x - 20 * Math.cos(step * Math.PI / 16), y - 24 * Math.sin(step * Math.PI / 16)]);
  }
  const others = Object.values(places).filter((place) => place !== from && place !== to);
  const [across, down] = [to[0] - from[0], to[1] - from[1]];
  const length = Math.hypot(across, down);
  const least = length < 160 && !down ? 44 : 0; // neighbours in a row have no room between them
  const curves = BENDS.map((bend) => {
    const reach = 2 * (bend + Math.sign(bend) * least / 2) / length;
    const via = [(from[0] + to[0]) / 2 + down * reach, (from[1] + to[1]) / 2 - across * reach];
    const points = Array.from({ length: 97 }, (_, step) => along([from, via, to], step / 96))
      .filter((point) => !touches(point, from) && !touches(point, to));
    const hits = points.filter((point) => others.some((place) => touches(point, place))).length;
    return { points, cost: hits + Math.abs(bend) / 20 };
  });
  return curves.reduce((best, curve) => (curve.cost < best.cost ? curve : best)).points;
}

function arrow(kind, points, label, hint) {
  const doubled = kind === "recovery" || kind === "interlock";
  const size = kind === "interlock" ? 17 : doubled ? 12 : 10;
  const tip = points.at(-1);
  const back = points.findLast((point) => Math.hypot(point[0] - tip[0], point[1] - tip[1]) >= size) ?? points[0];
  const angle = Math.atan2(tip[1] - back[1], tip[0] - back[0]);
  const neck = [tip[0] - size * Math.cos(angle), tip[1] - size * Math.sin(angle)];
  const shaft = `M${[...points.slice(0, points.indexOf(back) + 1), neck].join(" L")}`;
  const [x, y] = points[Math.floor(points.length / 2)];
  const isVictim = kind.startsWith("victim");
  const isFlat = Math.abs(tip[0] - points[0][0]) > 2 * Math.abs(tip[1] - points[0][1]);
  const beside = isFlat
    ? { x, y: y + (y > (tip[1] + points[0][1]) / 2 ? 21 : -21) }
    : { x: x - 16, y, style: "text-anchor: end" };
  const wing = size * (doubled ? 0.6 : 0.42);
  return svg("g", { class: `link ${kind}` },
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
    label && svg("text", isVictim ? beside : { x, y }, label));
}
