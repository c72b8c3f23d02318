// The table of actors and hosted kinds. Its order and its search last from moment to moment.

const PARTS = { knot: " in a knot", bystander: " behind a knot" };

const isKind = (row) => row.active !== undefined;
const ifKind = (row, count) => (isKind(row) ? knownCount(count) : "");

/** Each column's field, its heading, and its text for a row. */
const COLUMNS = [
  ["address", "actor", (row) => (isKind(row) ? [`${row.address}/* `, soft(`${whole(row.active)} active`)] : [row.address, PARTS[row.part] && soft(PARTS[row.part])])],
  ["turns_per_second", "turns a second", (row) => rounded(row.turns_per_second)],
  ["running", "slots in use", (row) => whole(row.running) + (isKind(row) ? "" : ` of ${whole(row.slots)}`)],
  ["queued", "queued", (row) => whole(row.queued)],
  ["oldest_turn", "oldest turn", (row) => (row.oldest_turn === null ? "" : age(row.oldest_turn))],
  ["pending", "pending", (row) => ifKind(row, row.pending)],
  ["dead", "dead", (row) => ifKind(row, row.dead)],
];
const COLUMNS_OF_AN_ACTOR = 5;

function actorsPanel(isLive) {
  let [sortedBy, descending] = ["queued", true];
  let shown, isChosen;
  const search = html("input", {
    type: "search", class: "control", placeholder: isLive ? "Name or address" : "Search", "aria-label": "Search the actors",
    maxlength: 1000, oninput: onSearch,
  });
  const lookup = lookupView((address) => {
    search.value = address;
    onSearch();
  });
  const headings = COLUMNS.map(([field, name]) =>
    html("th", { scope: "col" }, html("button", { onclick: () => sortBy(field) }, name)));
  const [body, note] = [html("tbody"), html("p", { class: "soft" })];
  const table = html("div", { class: "rows" }, html("table", {}, html("thead", {}, html("tr", {}, headings)), body));
  const slow = cardList();
  const oldest = html("details", {}, html("summary", { class: "soft" }), slow.element);
  const element = html("section", { class: "actors" }, heading("Actors", "", search), lookup.element, table, note, oldest);

  function onSearch() {
    if (isLive) lookup.ask(search.value);
    show(...shown);
  }

  function sortBy(field) {
    descending = field === sortedBy ? !descending : field !== "address";
    [sortedBy, isChosen] = [field, true];
    show(...shown);
  }

  function order(one, other) {
    const [a, b] = [one[sortedBy] ?? -1, other[sortedBy] ?? -1];
    const knotsFirst = isChosen ? 0 : (other.part === "knot") - (one.part === "knot");
    return knotsFirst || (descending ? -1 : 1) * (sortedBy === "address" ? a.localeCompare(b, "en", { numeric: true }) : a - b);
  }

  const draw = onChange((rows, columns) => body.replaceChildren(...rows.map((row) =>
    html("tr", { class: row.part ?? "" }, COLUMNS.slice(0, columns).map(([, , text]) => html("td", {}, text(row)))))));

  function show(run, moment) {
    shown = [run, moment];
    const words = search.value.toLowerCase().split(/\s+/);
    const rows = moment.table.filter((row) => words.every((word) => row.address.toLowerCase().includes(word)));
    const columns = moment.table.some(isKind) ? COLUMNS.length : COLUMNS_OF_AN_ACTOR;
    headings.forEach((cell, index) => {
      cell.hidden = index >= columns;
      cell.ariaSort = COLUMNS[index][0] !== sortedBy ? null : descending ? "descending" : "ascending";
    });
    draw(rows.toSorted(order), columns);
    const listed = moment.table.reduce((sum, row) => sum + (row.active ?? 1), 0);
    note.textContent = [
      moment.actors ? !rows.length && "No row of this table matches." : "No actor is running.",
      listed < moment.actors && `Of ${whole(moment.actors)} actors, only the busiest and the most backed-up are listed.`,
    ].filter(Boolean).join(" ");
    slow.show([], moment.slow, "slow");
    oldest.firstChild.textContent = `Where the ${moment.slow.length >= 10 ? `${moment.slow.length} ` : ""}oldest turns await`;
    oldest.hidden = !moment.slow.length;
    element.hidden = !run.live && !run.moments.some((each) => each.table.length);
  }
  return { element, show };
}
