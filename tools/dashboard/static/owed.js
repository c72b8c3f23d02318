// Scheduled calls by domain, and the dead letters and paused runs with the commands that end them.

const knownCount = (count) => (count === null || count === undefined ? "unknown" : whole(count));
const countOf = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const shellWord = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);

/** A recording has no app to ask, so it gives only the id. */
function letterCard({ id, sender, target, method, attempts, cause, run }, isLive) {
  const command = (verb) => ["unknot", verb, location.origin + location.pathname, id].map(shellWord).join(" ");
  const title = run === null ? [`${target}.${method} `, soft(`from ${sender}, dead after ${countOf(attempts, "attempt")}`)]
    : [`${target}.${method} `, soft(`the run ${run} is paused`)];
  return html("div", { class: "card letter warning" },
    html("h4", {}, title),
    html("p", { class: "cause" }, cause),
    isLive ? ["resend", "cancel"].map((verb) => html("p", { class: "advice" }, callId(command(verb)))) : html("p", {}, callId(id)));
}

function owedPanel(isLive) {
  const [counts, letters, note] = [html("div"), html("div", { class: "cards" }), html("p", { class: "soft" })];
  const element = html("section", { class: "owed" }, heading("Scheduled calls and runs"), counts, letters, note);
  const drawLetters = onChange((all) => letters.replaceChildren(...all.map((letter) => letterCard(letter, isLive))));
  const drawCounts = onChange((stores) => counts.replaceChildren(...stores.map((store) =>
    html("div", { class: "domain-owed" }, html("h4", {}, store.domain), terms([
      ["pending", knownCount(store.pending)],
      ["dead or paused", knownCount(store.dead)],
      ["delivered", whole(store.delivered ?? 0)],
      ["cancelled", whole(store.cancelled ?? 0)],
      ["failed attempts", whole(store.failed ?? 0)],
    ], { class: "tiles" })))));

  function show(run, { stores }) {
    const all = stores.flatMap((store) => store.letters ?? []);
    const dead = stores.reduce((sum, store) => sum + store.dead, 0);
    drawCounts(stores);
    drawLetters(all);
    note.textContent = [
      "Pending and dead calls are the store’s. The other figures count from the start of the process.",
      all.length < dead && `${whole(all.length)} of ${whole(dead)} are listed; “unknot store STORE dead” has the rest.`,
      all.length > 0 && (isLive ? "The commands need the operator’s token." : "“unknot store STORE resend” takes an id."),
    ].filter(Boolean).join(" ");
    element.hidden = !stores.length;
  }
  return { element, show };
}
