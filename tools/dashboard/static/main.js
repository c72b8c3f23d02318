// Shows the embedded recording or, with none, follows the app that served the page.

const POLL_MILLISECONDS = 500;

const byId = (id) => document.getElementById(id);

function showRecording({ title, runs, same_clock }) {
  document.title = `${title} · unknot`;
  byId("title").textContent = title === runs[0].title ? "a recording" : title;
  byId("runs").classList.toggle("pair", runs.length > 1);
  const views = runs.map((run, index) => {
    const others = (all) => (same_clock ? all.toSpliced(index, 1) : []);
    const onMove = (time) => others(views).forEach((view) => view.keepUp(time));
    return runView(byId("runs"), run, { peers: others(runs), onMove });
  });
}

const say = onChange((tone, status, notice = "", stack = []) => {
  Object.assign(byId("status"), { className: `status ${tone}`, textContent: status });
  Object.assign(byId("notice"), { className: `notice ${tone}`, hidden: !notice });
  byId("notice").replaceChildren(notice, stack.length ? stackOf(stack.slice(-4)) : "");
});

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
  return { ...run, moments: kept.map((id) => known.get(id)), live: true };
}

/** How the page stands to the app. What is wrong now is said even while an older moment is on show. */
function sayHow(run, update, isFollowing) {
  const latest = run?.moments.at(-1);
  const isTroubled = latest?.tone === "alarm" || latest?.tone === "warning";
  document.title = isTroubled ? `${latest.headline} · unknot` : "unknot";
  document.body.classList.toggle("gone", update === null);
  if (update === null) {
    const last = run ? ` It was last heard at ${toTheSecond(run, latest.time)} on ${dateAndZone(run, latest.time)}.` : "";
    say("alarm", "disconnected", `The app has gone, or cannot be reached.${last}`);
  } else if (typeof update === "number") {
    say("warning", "waiting", `The app turned this page away (HTTP ${update}). Too many may be open.`);
  } else if (update.blocked_at.length) {
    say("alarm", "blocked", `The app’s event loop has been blocked for ${whole(update.silent_for)} s, at:`, update.blocked_at);
  } else if (isFollowing) {
    say("good", "live");
  } else if (isTroubled) {
    say(latest.tone, "paused", `Now: ${latest.headline}. This page is paused; press Follow to see it.`);
  } else {
    say("calm", "paused");
  }
}

async function followApp() {
  let run, view, update;
  let isFollowing = true;
  const onShow = (following) => sayHow(run, update, isFollowing = following);
  for (;;) {
    update = await fetchUpdate(run?.moments.at(-1).id ?? 0);
    if (!update?.run) {
      sayHow(run, update, isFollowing);
    } else if (run && update.run.unix_time !== run.unix_time) {
      return location.reload(); // the app has started again
    } else {
      run = merged(run, update);
      if (view) view.update(run);
      else view = runView(byId("runs"), run, { onShow });
    }
    await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS * (update ? 1 : 4)));
  }
}

const recording = JSON.parse(byId("recording").textContent);
if (recording) showRecording(recording);
else followApp();
