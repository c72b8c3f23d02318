// Shows the embedded recording or, with none, follows the app that served the page.

const POLL_MILLISECONDS = 500;
const PATIENCE_SECONDS = 5;

const byId = (id) => document.getElementById(id);

function showRecording({ title, runs, same_clock }) {
  document.title = `${title} · unknot`;
  byId("title").textContent = title === runs[0].title ? "a recording" : title;
  byId("runs").classList.toggle("pair", runs.length > 1);
  const views = runs.map((run, index) => {
    const others = (all) => (same_clock ? all.toSpliced(index, 1) : []);
    return runView(byId("runs"), run, others(runs), (time) => others(views).forEach((view) => view.keepUp(time)));
  });
}

function say(tone, status, notice = "") {
  Object.assign(byId("status"), { className: `status ${tone}`, textContent: status });
  Object.assign(byId("notice"), { hidden: !notice, textContent: notice });
}

/** Null if the app has gone, and the response's status if it turned the page away. */
async function fetchUpdate(after) {
  try {
    const response = await fetch(`update?after=${after}`, { signal: AbortSignal.timeout(30_000) });
    return response.ok ? await response.json() : response.status;
  } catch {
    return null;
  }
}

function merged(old, { run, kept }) {
  const known = new Map([...old?.moments ?? [], ...run.moments].map((moment) => [moment.id, moment]));
  const moments = kept.map((id) => known.get(id));
  const plans = Object.fromEntries(moments.map(({ scene }) => [scene, run.plans[scene] ?? old.plans[scene]]));
  return { ...run, moments, plans, live: true };
}

async function followApp() {
  let run, view, heardAt;
  for (;;) {
    const update = await fetchUpdate(run?.moments.at(-1).id ?? 0);
    if (update === null) {
      const last = heardAt ? ` This is how it stood at ${heardAt.toLocaleTimeString("en-GB")}.` : "";
      say("alarm", "disconnected", `The app has gone, or cannot be reached.${last}`);
    } else if (typeof update === "number") {
      say("warning", "waiting", `The app turned this page away (HTTP ${update}). Too many may be open.`);
    } else if (run && update.run.unix_time !== run.unix_time) {
      return location.reload(); // the app has started again
    } else {
      run = merged(run, update);
      heardAt = new Date();
      if (view) view.update(run);
      else view = runView(byId("runs"), run);
      if (update.silent_for < PATIENCE_SECONDS) say("good", "live");
      else say("alarm", "blocked", `The app’s event loop has been blocked for ${duration(update.silent_for)}.`);
    }
    await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS * (update ? 1 : 4)));
  }
}

const recording = JSON.parse(byId("recording").textContent);
if (recording) showRecording(recording);
else followApp();
