// One run: its sentence, its slider, and the panels that follow the slider.

const PLAY_MILLISECONDS = 350;

/**
 * The panels, in reading order. Each is an `element`, and a `show(run, moment)` that fills or hides it.
 * One that answers an everyday question is offered under the headline.
 */
function panelsOf(run, { waits, peers, goToTime, goToMoment }) {
  const answers = (question, panel) => ({ ...panel, question });
  const ofAnApp = () => [
    answers("What is stuck?", troublePanel(run.live)),
    waits,
    answers("What is this actor doing?", actorsPanel(run.live)),
    progressPanel(goToTime),
    answers("Where did the time go?", chainsPanel(run.live)),
    answers("What is owed or dead?", owedPanel(run.live)),
    answers("Who waits for a quota?", quotasPanel()),
  ];
  return [
    ...(waits ? ofAnApp() : []), // a replay has only its executor
    answers("Are promises kept?", executorsPanel(goToTime, peers)),
    ...(waits ? [nodesPanel(), ticketsPanel(goToMoment)] : []),
    answers("What happened?", eventsPanel(goToTime, goToMoment)),
  ];
}

/** Appends the run to `parent`. `peers` share its clock, and `onMove` is told where it goes. */
function runView(parent, run, { peers = [], onMove = () => {}, onShow = () => {} }) {
  run = withTimesOfDeath(run);
  let moment = run.moments.find((each) => each.id === run.opens_at);
  let following = Boolean(run.live);
  let player = null;

  const verdict = html("div");
  const caveats = html("p", { class: "caveats" });
  const readout = html("output");
  const button = html("button", { class: "control", onclick: run.live ? follow : play });
  // It steps through moments and not seconds: a knot may last a millisecond of an hour's run.
  const slider = html("input", {
    type: "range", min: 0, "aria-label": "Time", oninput: () => goTo(run.moments[slider.valueAsNumber]),
  });
  const momentAt = (time) => run.moments.findLast((each) => each.time <= time + 1e-9) ?? run.moments[0];
  const goToTime = (time) => goTo(momentAt(time));
  const waits = moment.graph && waitsPanel();
  const goToMoment = (id) => {
    goTo(run.moments.find((each) => each.id === id));
    waits.reveal();
  };
  const panels = panelsOf(run, { waits, peers, goToTime, goToMoment });
  panels.forEach(({ element }, index) => element.style.setProperty("--place", index));
  const nav = questions(panels.filter((panel) => panel.question));
  const article = html("article", { class: "run", style: `--panels: ${panels.length}` },
    html("header", {}, html("h2", {}, run.title, " ", soft(run.subtitle)), verdict, caveats, nav.element),
    html("div", { class: "clock" }, button, slider, readout),
    panels.map((panel) => panel.element));
  parent.append(article);
  markFolds(article);

  // Runs that share a clock still end at different times, and the end of one is the end of all.
  const tellPeers = () => onMove(moment === run.moments.at(-1) ? Infinity : moment.time);

  function goTo(next) {
    rest(next);
    tellPeers();
  }

  function rest(next) {
    stop();
    moment = next;
    following = false;
    show();
  }

  function follow() {
    following = !following;
    update(run);
  }

  function stop() {
    clearInterval(player);
    player = null;
  }

  function play() {
    if (player) return goTo(moment);
    if (moment === run.moments.at(-1)) moment = run.moments[0];
    player = setInterval(() => {
      moment = run.moments[run.moments.indexOf(moment) + 1] ?? moment;
      if (moment === run.moments.at(-1)) stop();
      show();
      tellPeers();
    }, PLAY_MILLISECONDS);
    show();
  }

  const drawVerdict = onChange((tone, headline, sentence, also) => {
    verdict.className = `verdict ${tone}`;
    verdict.replaceChildren(html("strong", {}, headline), sentence, ...also.map((other) =>
      html("p", { class: `also ${other.tone}` }, html("em", {}, `${other.headline}.`), ` ${other.sentence}`)));
  });

  function show() {
    drawVerdict(moment.tone, moment.headline, moment.sentence, moment.also);
    caveats.textContent = [
      run.dropped && `${whole(run.dropped)} of the records were dropped; the events show where.`,
      ...moment.caveats,
      ...run.notes,
    ].filter(Boolean).join(" ");
    slider.max = run.moments.length - 1;
    slider.value = run.moments.findLastIndex((each) => each.id <= moment.id);
    slider.setAttribute("aria-valuetext", clock(run, moment.time));
    const place = run.unix_time === null ? `of ${clock(run, run.moments.at(-1).time)}` : dateAndZone(run, moment.time);
    readout.replaceChildren(html("b", {}, clock(run, moment.time)), " ", soft(place + (run.thinned ? ", thinned" : "")));
    button.textContent = following || player ? "Pause" : run.live ? "Follow" : "Play";
    for (const panel of panels) panel.show(run, moment);
    nav.show();
    onShow(following);
  }

  function update(newer) {
    run = newer; // a paused moment stays on show, even once the app has forgotten it
    if (following) moment = run.moments.at(-1);
    show();
  }

  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", show);
  update(run);
  return { update, keepUp: (time) => rest(momentAt(time)) };
}
