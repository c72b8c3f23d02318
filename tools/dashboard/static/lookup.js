// What a live app says of the searched words: the actor at that address, and the active ones that match.

const LOOKUP_PAUSE_MILLISECONDS = 200;
const LOOKUP_POLL_MILLISECONDS = 2000;

function runText({ id, method, state, steps, more_steps, signals, wakes_in }) {
  const waits = [...signals.map((name) => `the signal ${name}`), ...(wakes_in === null ? [] : [`${age(wakes_in)} more`])];
  const done = `${more_steps ? "at least " : ""}${countOf(steps, "step")} done`;
  return `${id} (${method}): ${waits.length ? `waiting for ${waits.join(" or ")}` : state}, ${done}`;
}

function pendingText({ name, target, method, due, every, cron, attempts, error }) {
  const when = new Date(due).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "long" });
  return [
    `${target}.${method}`, name && `named ${name}`, `due ${when}`, every && `every ${duration(every)}`,
    cron && `by ${cron}`, attempts && countOf(attempts, "attempt"), error && `failing: ${error}`,
  ].filter(Boolean).join(", ");
}

/** Null if the app did not answer. */
async function fetchLookup(text) {
  try {
    const response = await fetch(`lookup?${new URLSearchParams({ address: text })}`, { signal: AbortSignal.timeout(30_000) });
    return response.ok ? await response.json() : null;
  } catch {
    return null;
  }
}

/** `onPick` is given the address of a match that is clicked. */
function lookupView(onPick) {
  const [head, facts, matches] = [html("div", { role: "status" }), html("div"), html("div", { class: "matches" })];
  const [turns, letters] = [cardList(), html("div", { class: "cards" })];
  const element = html("div", { class: "lookup", hidden: "" }, head, turns.element, facts, letters, matches);
  let [asked, timer] = [0, null];

  const drawHead = onChange((address, sentence) => head.replaceChildren(address ? html("h4", {}, `${address} `, soft("now")) : "", sentence));
  const drawLetters = onChange((dead) => letters.replaceChildren(...dead.map((letter) => letterCard(letter, true))));
  const drawFacts = onChange((lists) => facts.replaceChildren(...lists.map(([name, lines]) =>
    html("div", { class: "fact" }, soft(name), html("ul", {}, lines.map((line) => html("li", {}, line)))))));
  const drawMatches = onChange((addresses, omitted) => matches.replaceChildren(
    addresses.length ? soft(omitted ? `${whole(addresses.length)} of ${whole(addresses.length + omitted)} active actors that match:` : "Active now:") : "",
    ...addresses.map((address) => html("button", { class: "control", onclick: () => onPick(address) }, address))));

  function draw(found) {
    const isAddress = found && found.presence !== "no address";
    const otherwise = found?.matches.length ? "" : "No active actor matches. For a stored one, give its whole address, as in domain/kind/key.";
    drawHead(isAddress && found.address, isAddress ? found.sentence : found ? otherwise : "The app did not answer the search.");
    turns.show([], found?.turns ?? [], "slow");
    const isKnown = ["active", "stored"].includes(found?.presence);
    const list = (name, lines) => [lines ?? [], found?.cut.includes(name) ? ["and more, which are not listed"] : [], isKnown && lines?.length === 0 ? ["none"] : []].flat();
    drawFacts(!found ? [] : [
      ["turns", list("turns", null)],
      ["queued", list("queue", found.queued === null ? null : found.queue)],
      ["runs", list("runs", found.runs?.map(runText))],
      ["pending", list("pending", found.pending?.map(pendingText))],
      ["dead", found.dead?.length ? [whole(found.dead.length), ...list("dead", null)] : list("dead", found.dead)],
    ].filter(([, lines]) => lines.length));
    drawLetters(found?.dead ?? []);
    drawMatches(found?.matches ?? [], found?.matches_omitted ?? 0);
    element.hidden = false;
  }

  async function poll(text, number) {
    const found = await fetchLookup(text);
    if (number !== asked) return;
    draw(found);
    timer = setTimeout(poll, LOOKUP_POLL_MILLISECONDS, text, number);
  }

  function ask(text) {
    clearTimeout(timer);
    asked += 1;
    if (text.trim()) timer = setTimeout(poll, LOOKUP_PAUSE_MILLISECONDS, text, asked);
    else element.hidden = true;
  }
  return { element, ask };
}
