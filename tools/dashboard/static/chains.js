// Slow and failed chains, and the timeline of the one that is chosen. It does not follow the slider.

const CHAINS_POLL_MILLISECONDS = 1000;
const CHAIN_ENDINGS = { done: "", open: "still open", lost: "open when its journal ended" };

/** How a bar that has no running part is drawn, and what that is called. */
function idleStretch({ kind, is_away }) {
  if (["quota", "wait", "outside"].includes(kind)) return ["waiting", "waited"];
  return is_away ? ["away", "took"] : ["queued", "queued"];
}

function timelineRow(bar, seconds) {
  const place = (time) => `${100 * time / (seconds || 1)}%`;
  const stretch = (name, from, to) =>
    html("span", { class: `stretch ${name}`, style: `left: ${place(from)}; width: ${place(to - from)}` });
  const waited = (bar.started ?? bar.sent) - bar.sent;
  const [idle, verb] = idleStretch(bar);
  const facts = [
    !["call", "outside"].includes(bar.kind) && bar.kind,
    bar.is_away ? "its callee’s end is not recorded" : bar.node.includes("~") && `on ${bar.node}`,
    bar.is_replayed && "from the store",
    ...bar.resumed.slice(-3).map((at) => `resumed at ${duration(at)}`),
  ].filter(Boolean);
  const ending = bar.error || (CHAIN_ENDINGS[bar.ending] ?? bar.ending);
  const figures = bar.started === null
    ? `${verb} ${duration(bar.ended - bar.sent)}`
    : `${waited >= 0.001 ? `queued ${duration(waited)}, ` : ""}${bar.kind === "run" ? "took" : "ran"} ${duration(bar.ended - bar.started)}`;
  return html("li", { class: `span ${bar.ending}`, title: `At ${duration(bar.sent)}${bar.id && `, ${bar.id}`}` },
    html("div", { class: "what", style: `--depth: ${Math.min(bar.depth, 10)}` },
      html("span", { class: "name" }, bar.name), " ", ending && html("em", {}, ending), " ", soft(facts.join(", "))),
    html("div", { class: "track" },
      bar.started === null ? stretch(idle, bar.sent, bar.ended) : [
        waited >= 0.001 && stretch("queued", bar.sent, bar.started), stretch("running", bar.started, bar.ended)],
      bar.resumed.map((at) => stretch("resumed", at, at))),
    html("div", { class: "times soft" }, figures));
}

function chainsPanel(isLive) {
  let [report, chosen] = [null, null];
  const search = html("input", {
    type: "search", class: "control", placeholder: "Id or name", "aria-label": "Find a chain", oninput: draw,
  });
  const [list, note] = [html("div", { class: "rows" }), html("p", { class: "soft" })];
  const [title, detail] = [html("div", { class: "call" }), html("div")];
  const timeline = html("div", { class: "timeline" }, title, detail);
  const element = html("section", { class: "chains" }, heading("Slow and failed chains", "", search), list, timeline, note);

  const matches = (chain, text) => chain.chain_id === text || chain.runs.includes(text)
    || chain.bars.some((bar) => bar.id === text || `${bar.name} ${bar.error}`.toLowerCase().includes(text.toLowerCase()));

  function choose(id) {
    chosen = report.chains.find((chain) => chain.chain_id === id);
    draw();
  }

  const drawList = onChange((rows, shownId) => {
    const focused = [...list.children].indexOf(document.activeElement);
    list.replaceChildren(...rows.map(({ chain_id, name, unix_time, took, error }) =>
      html("button", { class: "chain", "aria-pressed": chain_id === shownId, onclick: () => choose(chain_id) },
        soft(`${dayOf({ unix_time }, 0)} ${toTheSecond({ unix_time }, 0)}`),
        html("span", {}, name, " ", error && html("em", {}, error)), html("span", {}, took))));
    list.children[focused]?.focus({ preventScroll: true });
  });

  const drawTitle = onChange((name, id) => title.replaceChildren(html("h4", {}, name), callId(id)));

  const drawDetail = onChange(({ summary, runs, notes, bars, seconds }) => detail.replaceChildren(
    html("p", { class: "summary" }, summary && `Longest: ${summary}.`, runs.length > 0 && [" ", soft(`Run id: ${runs.join(", ")}`)]),
    html("div", { class: "span axis soft" }, html("div", { class: "track" },
      [0, 0.5, 1].map((share) => html("span", {}, duration(share * seconds))))),
    html("ul", { class: "spans" }, bars.map((bar) => timelineRow(bar, seconds))),
    legend([["running", "running"], ["queued", "queued"], ["waiting", "waiting"], ["away", "not recorded"]]
      .map(([name, text]) => [html("span", { class: `stretch ${name}` }), text])),
    html("p", { class: "caveats" }, notes.join(" "))));

  function draw() {
    const text = search.value.trim();
    const all = report?.chains ?? [];
    const rows = all.filter((chain) => matches(chain, text));
    chosen = all.find((chain) => chain.chain_id === chosen?.chain_id) ?? chosen; // it stays once the app drops it
    const shown = chosen && matches(chosen, text) ? chosen : rows[0];
    drawList(rows.map(({ chain_id, name, unix_time, seconds, is_open, error, bars }) => ({
      chain_id, name, unix_time, error: bars[0].error || (error && `${error} inside`),
      took: is_open ? `open for ${age(seconds)}` : duration(seconds),
    })), shown?.chain_id);
    timeline.hidden = !shown;
    if (shown) {
      drawTitle(shown.name, shown.chain_id);
      drawDetail(shown);
    }
    const count = text ? `${whole(rows.length)} of ${whole(all.length)} match.` : !all.length && "None so far.";
    note.textContent = [count, report?.note].filter(Boolean).join(" ");
    element.hidden = !isLive && !all.length;
  }

  let askedAt = -Infinity;
  async function ask() {
    askedAt = Infinity;
    try {
      const response = await fetch("chains", { signal: AbortSignal.timeout(30_000) });
      if (response.ok) report = await response.json();
    } catch {
      // The page says elsewhere that the app has gone.
    }
    askedAt = performance.now();
    draw();
  }

  function show(run) {
    if (isLive && performance.now() - askedAt >= CHAINS_POLL_MILLISECONDS) ask();
    if (isLive || report) return;
    report = run.chains ?? { chains: [] };
    draw();
  }
  return { element, show };
}
