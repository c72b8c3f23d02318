// The tickets and the events. A click on a row goes to its moment.

const PHASES = ["waiting", "probing", "claiming"];
const took = (ticket) => ticket.waiting + ticket.probing + ticket.claiming;
const kept = (shown, total) => (shown < total ? `${whole(shown)} of ${whole(total)} kept` : "");

function ticketsPanel(goToMoment) {
  const count = soft("");
  const rows = html("div", { class: "rows" });
  const key = legend(PHASES.map((phase) => [html("span", { class: `swatch ${phase}` }), phase]));
  const element = html("section", { class: "tickets" },
    heading("Tickets", "how long each deadlock took to break", count), rows, key);

  const draw = onChange((tickets, unix_time) => {
    const longest = Math.max(1e-9, ...tickets.map(took));
    rows.replaceChildren(...tickets.map((ticket) => {
      const phases = PHASES.map((phase) => `${phase} ${duration(ticket[phase])}`).join(", ");
      return html("button", { class: "row ticket", title: phases, onclick: () => goToMoment(ticket.moment) },
        soft(clock({ unix_time }, ticket.time)),
        html("span", {}, ticket.victim, " ", soft(`ticket ${ticket.name}`)),
        html("span", { class: "bar", role: "img", "aria-label": phases }, PHASES.map((phase) =>
          html("span", { class: phase, style: `width: ${100 * ticket[phase] / longest}%` }))),
        html("span", {}, duration(took(ticket))));
    }));
    if (!tickets.length) rows.append(html("p", { class: "empty" }, "No deadlock was broken."));
    key.hidden = !tickets.length;
  });

  function show(run, moment) {
    const tickets = inReadingOrder(run, run.tickets);
    draw(tickets, run.unix_time);
    count.textContent = kept(tickets.length, run.totals["deadlock.broken"]);
    tickets.forEach((ticket, index) => rows.children[index].setAttribute("aria-current", ticket.moment === moment.id));
  }
  return { element, show };
}

function eventsPanel(goToTime) {
  const count = soft("");
  const filter = html("select", { class: "control", "aria-label": "Kind of event", onchange: () => show(...shown) });
  const rows = html("div", { class: "rows" });
  const element = html("section", { class: "events" }, heading("Events", "", html("span", {}, count, " ", filter)), rows);
  let shown;

  const drawKinds = onChange((kinds) => {
    const chosen = filter.value;
    filter.replaceChildren(...["", ...kinds].map((kind) => new Option(kind || "all kinds", kind, false, kind === chosen)));
  });
  const drawRows = onChange((events, unix_time) => {
    rows.replaceChildren(...events.map((event) =>
      html("button", { class: `row event ${event.tone}`, onclick: () => goToTime(event.time) },
        soft(clock({ unix_time }, event.time)),
        html("span", { class: "kind" }, event.kind),
        html("span", {}, event.domain && soft(`${event.domain}: `), event.text))));
    if (!events.length) rows.append(html("p", { class: "empty" }, "No events."));
  });

  function show(run, moment) {
    shown = [run, moment];
    element.hidden = !moment.graph && !run.events.length;
    drawKinds(Object.keys(run.totals).sort());
    const chosen = (kind) => !filter.value || kind === filter.value;
    const events = inReadingOrder(run, run.events.filter((event) => chosen(event.kind)));
    const total = Object.entries(run.totals).reduce((sum, [kind, number]) => sum + chosen(kind) * number, 0);
    drawRows(events, run.unix_time);
    count.textContent = kept(events.length, total);
    events.forEach((event, index) => rows.children[index].classList.toggle("later", event.time > moment.time));
  }
  return { element, show };
}

const inReadingOrder = (run, items) => (run.live ? items.toReversed() : items);
