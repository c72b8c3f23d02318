// Standing knots and stuck turns, with the call ids that `unknot abort` takes.

/** An id, and a button that copies it. Where a page may not use the clipboard, it is selected. */
function callId(id) {
  const code = html("code", { class: "id" }, id);
  const button = html("button", { class: "control soft", "aria-label": `Copy ${id}`, onclick: copy }, "Copy");

  async function copy() {
    getSelection().selectAllChildren(code);
    button.textContent = await navigator.clipboard?.writeText(id).then(() => "Copied", () => null) ?? "Selected";
    setTimeout(() => { button.textContent = "Copy"; }, 2000);
  }
  return html("span", { class: "copy" }, code, button);
}

const stackOf = (frames) => html("pre", { class: "stack" }, frames.join("\n"));

function knotCard({ cycle, calls, calls_omitted }) {
  const names = cycle.length > 6 ? [...cycle.slice(0, 5), `${whole(cycle.length - 5)} more`] : cycle;
  return html("div", { class: "card knot-card warning" },
    html("h4", {}, [...names, cycle[0]].join(" → "), " ", html("span", { class: "age" })),
    calls.map((call) => html("p", { class: "call" },
      html("span", {}, `${call.caller} → ${call.callee}.${call.method} `, soft(call.state)), callId(call.call_id))),
    calls_omitted > 0 && soft(`and ${whole(calls_omitted)} more between these actors`));
}

function turnCard(state, { call_id, address, method, waits_for, awaits_at, stack, is_bystander, cancelled }) {
  const line = (name, ...content) => html("p", { class: "fact" }, soft(`${name} `), html("span", {}, content));
  const look = is_bystander ? "bystander-card calm" : state === "stuck" ? "stuck-card alarm" : "slow-card calm";
  return html("div", { class: `card ${look}` },
    html("div", { class: "call" },
      html("h4", {}, `${address}.${method} `, html("span", { class: "age" }), is_bystander && soft(" behind a knot")), callId(call_id)),
    cancelled && line("cancelled", "but it has not ended: its clean-up hangs, or it has swallowed that.",
      html("span", { class: "advice" }, " An abort interrupts it again. If it outlives that too, restart the process.")),
    awaits_at && line("awaits at", html("code", { class: "awaits" }, awaits_at)),
    waits_for.length > 0 && line("waits for", waits_for.join(", ")),
    line("behind it", html("span", { class: "behind" })),
    stack.length > 1 && html("details", {}, html("summary", { class: "soft" }, "the whole stack"), stackOf(stack)));
}

function behindText({ queued, behind }) {
  const count = queued === 1 ? "1 call" : `${whole(queued)} calls`;
  return queued ? count + (behind.length ? `: ${behind.join(", ")}` : "") : "nothing";
}

/** A card is kept for as long as its subject is, so that a selection or an open stack survives. */
function cardList() {
  const element = html("div", { class: "cards" });
  let cards = new Map();

  function show(knots, turns, state) {
    const subjects = [
      ...knots.map((knot) => [JSON.stringify([knot.cycle, knot.calls, knot.calls_omitted]), knot, knotCard]),
      ...turns.map((turn) => [JSON.stringify([turn.call_id, turn.stack, turn.waits_for, turn.is_bystander, turn.cancelled]), turn, () => turnCard(state, turn)]),
    ];
    const kept = cards;
    cards = new Map(subjects.map(([key, subject, make]) => [key, kept.get(key) ?? make(subject)]));
    if ([...kept.keys()].join() !== [...cards.keys()].join()) element.replaceChildren(...cards.values());
    for (const [key, subject] of subjects) {
      cards.get(key).querySelector(".age").textContent = `for ${age(subject.age)}`;
      if (subject.behind) cards.get(key).querySelector(".behind").textContent = behindText(subject);
    }
  }
  return { element, show };
}

function troublePanel(isLive) {
  const list = cardList();
  const advice = html("p", { class: "soft advice" }, "To end one: ",
    html("code", {}, `unknot abort ${location.href} CALL_ID`), ". The app needs an operator’s token for that.");
  const element = html("section", { class: "trouble" }, heading("What is stuck"), list.element, advice);
  element.classList.toggle("gone", !isLive); // a recording has no app to act on

  function show(run, moment) {
    // A knot that is about to be broken would only make a live page jump.
    const [standing, stuck] = [moment.standing.filter((knot) => !run.live || knot.age >= 1), moment.stuck];
    list.show(standing, stuck, "stuck");
    element.hidden = !standing.length && !stuck.length;
  }
  return { element, show };
}
