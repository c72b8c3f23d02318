// The broken deadlocks and the events. A click on a row goes to its moment.

const PHASES = ["waiting", "probing", "claiming"];
const took = (ticket) => ticket.waiting + ticket.probing + ticket.claiming;
const kept = (shown, total) => (shown < total ? `${whole(shown)} of ${whole(total)} kept` : "");

function ticketsPanel(goToMoment) {
  const count = soft("");
  const rows = html("div", { class: "rows" });
  const key = legend(PHASES.map((phase) => [html("span", { class: `swatch ${phase}` }), phase]));
  const element = html("section", { class: "tickets" },
    heading("Broken deadlocks", "how long each took", count), rows, key);

  const draw = onChange((tickets) => {
    const longest = Math.max(1e-9, ...tickets.map(took));
    rows.replaceChildren(...tickets.map((ticket) => {
      const phases = PHASES.map((phase) => `${phase} ${duration(ticket[phase])}`).join(", ");
      return html("button", { class: "row ticket", title: phases, onclick: () => goToMoment(ticket.moment) },
        soft(ticket.stamp),
        html("span", {}, ticket.victim, " ", ticket.name && soft(`ticket ${ticket.name}`)),
        html("span", { class: "bar", role: "img", "aria-label": phases }, PHASES.map((phase) =>
          html("span", { class: phase, style: `width: ${100 * ticket[phase] / longest}%` }))),
        html("span", {}, duration(took(ticket))));
    }));
    if (!tickets.length) rows.append(html("p", { class: "empty" }, "None was broken in the time that this page covers."));
    key.hidden = !tickets.length;
  });

  function show(run, moment) {
    const tickets = inReadingOrder(run, run.tickets).map(stamper(run));
    draw(tickets);
    count.textContent = kept(tickets.length, run.totals["deadlock.broken"]);
    tickets.forEach((ticket, index) => rows.children[index].setAttribute("aria-current", ticket.moment === moment.id));
  }
  return { element, show };
}

function eventsPanel(goToTime, goToMoment) {
  const count = soft("");
  const filter = html("select", { class: "control", "aria-label": "Kind of event", onchange: () => show(...shown) });
  const rows = html("div", { class: "rows" });
  const element = html("section", { class: "events" }, heading("Events", "", html("span", {}, count, " ", filter)), rows);
  let shown;

  const drawKinds = onChange((kinds) => {
    const chosen = filter.value;
    filter.replaceChildren(...["", ...kinds].map((kind) => new Option(kind || "all kinds", kind, false, kind === chosen)));
  });
  const drawRows = onChange((events) => {
    rows.replaceChildren(...events.map((event) => {
      const onclick = () => (event.moment === null ? goToTime(event.time) : goToMoment(event.moment));
      const gone = event.isForgotten && { disabled: "", title: "The page no longer has this moment." };
      return html("button", { class: `row event ${event.tone}`, onclick, ...gone },
        soft(event.stamp),
        html("span", { class: "kind" }, event.kind),
        html("span", {}, event.domain && soft(`${event.domain}: `), event.text));
    }));
    if (!events.length) rows.append(html("p", { class: "empty" }, "No events."));
  });

  function show(run, moment) {
    shown = [run, moment];
    element.hidden = !moment.graph && !run.events.length;
    const marks = run.marks.map((mark) => mark.entry).filter((entry) => !(entry.kind in run.totals));
    drawKinds([...new Set([...Object.keys(run.totals), ...marks.map((entry) => entry.kind)])].sort());
    const chosen = ({ kind }) => !filter.value || kind === filter.value;
    const all = [...run.events, ...marks].filter(chosen).sort((one, other) => one.time - other.time);
    const ids = new Set(run.moments.map((each) => each.id));
    const events = inReadingOrder(run, all).map(stamper(run))
      .map((event) => (ids.has(event.moment) ? event : { ...event, moment: null, isForgotten: event.time < run.start }));
    const total = Object.entries(run.totals).reduce((sum, [kind, number]) => sum + chosen({ kind }) * number, 0);
    drawRows(events);
    count.textContent = kept(run.events.filter(chosen).length, total);
    events.forEach((event, index) => {
      rows.children[index].classList.toggle("later", event.time > moment.time);
      rows.children[index].setAttribute("aria-current", event.moment === moment.id);
    });
  }
  return { element, show };
}

const inReadingOrder = (run, items) => (run.live ? items.toReversed() : items);
