// The page follows two streams: the committed history, and the feed of the reply that is under way.
// It stores nothing, so a reload only reads both again.

const customer = new URLSearchParams(location.search).get("customer") || "ann";
const chat = `chats/${encodeURIComponent(customer)}`;
const $ = (id) => document.getElementById(id);

let reply = null; // the id of the reply that is under way, or of the next
let feed = null;
let committed = 0; // the offset of the history's last message
const items = new Map(); // the feed's items, by offset

function element(tag, text, properties) {
  return Object.assign(document.createElement(tag), { textContent: text }, properties);
}

function draw({ kind, text }) {
  return element("div", text, { className: `line ${kind}` });
}

function drawApproval({ signal, tool, args }, isOpen) {
  const card = draw({ kind: "approval", text: `For staff: may this ${tool} go ahead?` });
  for (const [name, value] of Object.entries(args)) card.append(`\n${name}: ${value}`);
  const buttons = element("div", "");
  const decide = (decision) => async () => {
    if (await ask("PUT", `replies/${reply}/${encodeURIComponent(signal)}`, decision)) buttons.remove();
  };
  buttons.append(
    element("button", "Approve", { onclick: decide("approve"), className: "main" }),
    element("button", "Reject", { onclick: decide("reject") }),
  );
  if (isOpen) card.append(buttons);
  return card;
}

// An item is a piece of the model's text, a request for approval, or a whole line.
function drawLive() {
  const all = committed > items.get(1)?.after ? [] : [...items.values()]; // the history has it now
  const lastWork = all.findLastIndex((item) => !item.signal);
  const lines = [];
  all.forEach((item, index) => {
    if (item.signal) lines.push(drawApproval(item, index > lastWork));
    else if (item.kind) lines.push(draw(item));
    else if (typeof all[index - 1] === "string") lines.at(-1).textContent += item;
    else lines.push(draw({ kind: "agent", text: item }));
  });
  $("live").replaceChildren(...lines);
}

// Returns the response, or else shows why there is none.
async function ask(method, path, body) {
  const response = await fetch(`${chat}/${path}`, { method, body }).catch(() => null);
  if (response?.ok) return response;
  $("notice").textContent = response ? await response.text() : "The desk cannot be reached.";
}

// When its connection is lost, an EventSource asks again by itself, with Last-Event-ID.
function listen(path, onmessage) {
  const source = Object.assign(new EventSource(`${chat}/${path}`), { onmessage });
  source.onopen = () => ($("notice").textContent = "");
  source.onerror = () => {
    const isRefused = source.readyState === EventSource.CLOSED;
    $("notice").textContent = isRefused ? "The desk refused this page. Reload it." : "Reconnecting…";
  };
  return source;
}

async function findReply() {
  const response = await ask("GET", "reply");
  if (!response) return setTimeout(findReply, 2000);
  const { id, open } = await response.json();
  if (feed) return;
  reply = id;
  $("send").disabled = $("send").hidden = open;
  $("stop").hidden = !open;
  if (open) follow();
}

function follow() {
  items.clear();
  feed = listen(`replies/${reply}`, ({ lastEventId, data }) => {
    items.set(Number(lastEventId), JSON.parse(data));
    drawLive();
  });
  feed.addEventListener("retract", ({ data }) => {
    for (const offset of JSON.parse(data)) items.delete(offset);
    drawLive();
  });
  feed.addEventListener("end", ({ data: state }) => {
    feed.close();
    feed = null;
    if (state !== "done") {
      $("notice").textContent = `The reply ended as ${state}, and was not kept.`;
      $("text").value ||= items.get(1)?.text ?? "";
      items.clear();
      drawLive();
    }
    findReply();
  });
}

async function say(text) {
  if ($("send").disabled) return;
  $("send").disabled = true;
  if (await ask("PUT", `replies/${reply}`, text)) $("text").value = "";
  findReply();
}

$("customer").textContent = customer;
$("stop").onclick = () => ask("DELETE", `replies/${reply}`);
for (const hint of $("hints").querySelectorAll("button")) hint.onclick = () => say(hint.textContent);
document.forms[0].onsubmit = (event) => {
  event.preventDefault();
  say($("text").value);
};
listen("history", ({ lastEventId, data }) => {
  committed = Number(lastEventId);
  $("history").append(...JSON.parse(data).map(draw));
  drawLive();
});
document.addEventListener("visibilitychange", findReply); // another tab may have spoken
findReply();
