// Each executor's envelope beside its certified capacity, and what became of its requests.

const percent = (part, of, digits) => `${(of ? 100 * part / of : 0).toFixed(digits)}%`;

/** The figures of `unknot replay`'s table, with its words and its rounding. */
function requestTiles({ requests, load }) {
  const { accepted, refused, countered, missed, on_time } = requests;
  const offered = accepted + refused;
  return terms([
    ["offered", whole(offered)],
    ["accepted", whole(accepted)],
    [`refused, ${percent(refused, offered, 1)}`, whole(refused)],
    [`countered, ${percent(countered, offered, 1)}`, whole(countered)],
    [`missed, ${percent(missed, accepted, 2)}`, whole(missed)],
    ...["failed", "cancelled", "evicted"].filter((name) => requests[name]).map((name) => [name, whole(requests[name])]),
    ["goodput", on_time === null ? "not recorded" : percent(on_time, offered, 1)],
    ...(load === null ? [] : [["load", load.toFixed(2)]]),
  ].map(([name, value]) => [soft(name), value]), { class: "tiles" });
}

/** `peers` are the runs that are compared with this one, whose bars get the same scale. */
function executorsPanel(goToTime, peers) {
  const list = html("div");
  const note = html("p", { class: "soft" },
    "Each request counts once. A countered one was accepted on a counter-offer. Missed is a share of the accepted, "
    + "and the rest are shares of the offered. Goodput is what has returned a result on time.");
  const element = html("section", { class: "executors" }, heading("Admission"), list, note);
  const cards = new Map();

  function show(run, moment) {
    element.hidden = !run.moments.some((each) => each.executors.length);
    for (const [address, card] of cards) {
      if (moment.executors.some((executor) => executor.address === address)) continue;
      card.remove();
      cards.delete(address);
    }
    for (const executor of moment.executors) {
      if (!cards.has(executor.address)) {
        cards.set(executor.address, executorCard(executor.address, goToTime, peers));
        list.append(cards.get(executor.address).element);
      }
      cards.get(executor.address).show(run, moment, executor);
    }
  }
  return { element, show };
}

function executorCard(address, goToTime, peers) {
  const figures = html("div");
  const charts = [stripChart(goToTime), stripChart(goToTime)];
  const element = html("div", { class: "executor" }, html("h4", {}, address), figures,
    html("div", { class: "charts" }, charts.map((chart) => chart.element)));

  const isThis = (executor) => executor.address === address;

  function show(run, moment, executor) {
    const { envelope, capacity, methods_omitted } = executor;
    figures.replaceChildren(
      requestTiles(executor),
      html("div", { class: "figures" }, envelopeFigures(envelope, methods_omitted), capacityFigures(capacity)));
    const series = (read, of = run) => charted(of).flatMap(({ time, executors }) =>
      executors.filter(isThis).map((each) => [time, read(each)]));
    const counts = (title, name, tint) => {
      const bars = (of) => {
        const totals = series((each) => each.requests[name], of);
        const unborn = charted(of)[charted(of).findIndex(({ executors }) => executors.some(isThis)) - 1];
        return barTrace(name, unborn ? [[unborn.time, 0], ...totals] : totals, timeAxis(of), tint);
      };
      const most = Math.ceil(Math.max(1, ...[run, ...peers].flatMap((each) => bars(each).y)));
      return { title, traces: [bars(run)], range: [0, most], tickvals: [0, most] };
    };
    const share = (title, read, tint) => ({
      title, range: [0, 105], tickvals: [0, 100], ticksuffix: "%",
      traces: [lineTrace("share", series((each) => 100 * read(each)), tint)],
    });
    charts[0].draw(run, moment.time, [
      counts("accepted", "accepted", "good"),
      counts("refused", "refused", "faint"),
      counts("promised and missed", "missed", "alarm"),
    ]);
    charts[1].draw(run, moment.time, [
      share("envelope: slots busy", (each) => each.envelope.load, "accent"),
      capacity && share("certified capacity: time left to promise", spareShare, "recovery"),
    ].filter(Boolean));
  }

  function remove() {
    for (const chart of charts) Plotly.purge(chart.element);
    element.remove();
  }
  return { element, show, remove };
}

// Slot-seconds alone would rise in a burst, with the horizon.
const spareShare = ({ envelope, capacity }) => capacity.slot_seconds / (envelope.slots * capacity.horizon);

function envelopeFigures({ slots, window, throughput, load, methods }, omitted) {
  return html("div", {},
    html("h4", {}, "Published envelope"),
    html("p", { class: "soft" }, `how the last ${duration(window)} went; no promise`),
    terms([
      ["busy", `${whole(100 * load)}% of ${whole(slots)} slots`],
      ["throughput", `${rounded(throughput)} a second`],
      ...Object.entries(methods).map(([name, { p50, p99 }]) => [name, `p50 ${duration(p50)}, p99 ${duration(p99)}`]),
    ]),
    omitted > 0 && html("p", { class: "soft" }, `and ${whole(omitted)} more, which are quicker`));
}

function capacityFigures(capacity) {
  const title = html("h4", {}, "Certified capacity");
  if (!capacity) return html("div", {}, title, html("p", { class: "soft" }, "none: this policy certifies nothing"));
  return html("div", {},
    title,
    html("p", { class: "soft" }, `what it can promise for the next ${duration(capacity.horizon)}`),
    terms([
      ["left", `${whole(capacity.slot_seconds)} slot-seconds`],
      ["committed", `${whole(capacity.committed)} slot-seconds`],
      ["tasks", `${whole(capacity.running)} running, ${whole(capacity.queued)} queued`],
    ]));
}
