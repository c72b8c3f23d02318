// Charts over time. plotly.js reads its labels as markup, so it is never given a user's text.

const BARS = 60;
const MARGINS = { l: 44, r: 12, t: 4, b: 24 };
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

const TICK_SECONDS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10_800, 21_600, 43_200, 86_400];

/** A run's span, in the unit that suits its length. */
function timeAxis(run) {
  const start = run.start;
  const end = Math.max(run.moments.at(-1).time, start + 1e-3);
  const [seconds, unit] = end - start > 3 * 3600 ? [3600, "h"] : end - start > 180 ? [60, "min"] : [1, "s"];
  return { start, end, seconds, unit };
}

/** Round times of day if the run has a wall clock. Otherwise plotly.js counts from the start. */
function ticks(run, { start, end, seconds, unit }, most) {
  if (run.unix_time === null) return { ticksuffix: ` ${unit}`, hoverformat: ".2f", nticks: most };
  const least = (end - start) / most;
  const step = TICK_SECONDS.find((each) => each >= least) ?? Math.ceil(least / 86_400) * 86_400;
  const local = run.unix_time - 60 * new Date(1000 * (run.unix_time + start)).getTimezoneOffset();
  const first = Math.ceil((local + start) / step) * step - local;
  const times = Array.from({ length: Math.floor((end - first) / step) + 1 }, (_, index) => first + index * step);
  const spell = step < 60 ? toTheSecond : toTheMinute;
  const text = (time) => (end - start > 86_400 ? `${dayOf(run, time)} ` : "") + spell(run, time + 1e-3);
  return { tickvals: times.map((time) => time / seconds), ticktext: times.map(text), unifiedhovertitle: { text: " " } };
}

/** The moments that the charts cover. */
const charted = (run) => run.moments.filter((moment) => moment.time >= run.start);

/** What a running total gains in each of some equal stretches, so that the bars add up to it. */
function gains(points, { start, end }, bars) {
  const width = (end - start) / bars;
  const heights = Array(bars).fill(0);
  const barAt = (time) => Math.min(bars - 1, Math.floor((time - start) / width));
  points.slice(1).forEach(([to, total], index) => {
    const [from, before] = points[index];
    // A restart counts from nothing. A small fall is a refusal that a counter-offer took back.
    const gain = total >= before / 2 ? total - before : total;
    for (let bar = barAt(from); bar <= barAt(to); bar++) {
      const overlap = Math.min(to, start + (bar + 1) * width) - Math.max(from, start + bar * width);
      heights[bar] += to > from ? gain * Math.max(0, overlap) / (to - from) : gain;
    }
  });
  return { heights, times: heights.map((_, bar) => start + (bar + 0.5) * width) };
}

function barTrace(name, points, axis, tint) {
  // With more bars than samples, one task would show as several fractions.
  const { heights, times } = gains(points, axis, Math.min(BARS, Math.max(8, points.length)));
  return { name, type: "bar", x: times, y: heights, marker: { color: colour(tint) } };
}

const rateTrace = (name, bars, { seconds }, tint) => ({
  name, type: "bar", x: bars.map(({ start, end }) => (start + end) / 2), y: bars.map((bar) => bar.per_second),
  width: bars.map(({ start, end }) => 0.88 * (end - start) / seconds), marker: { color: colour(tint) },
});

const lineTrace = (name, points, tint, shape = "linear") => ({
  name, type: "scatter", mode: "lines", x: points.map(([time]) => time), y: points.map(([, value]) => value),
  line: { color: colour(tint), width: 2, shape }, fill: "tozeroy", fillcolor: `${colour(tint)}22`,
});

/** Strips that share a time axis. A click goes to that time, and a swipe scrolls the page. */
function stripChart(goToTime) {
  const element = html("div", { class: "chart", onpointerdown: press });
  let span;

  // Not `click`: for a touch, plotly.js sends one of its own, which has no position.
  function press(down) {
    const done = new AbortController();
    addEventListener("pointercancel", () => done.abort(), { signal: done.signal });
    addEventListener("pointerup", (up) => {
      done.abort();
      if (!down.button && Math.hypot(up.clientX - down.clientX, up.clientY - down.clientY) < 10) pick(up);
    }, { signal: done.signal });
  }

  function pick({ clientX }) {
    const { left, width } = element.getBoundingClientRect();
    const share = (clientX - left - MARGINS.l) / (width - MARGINS.l - MARGINS.r);
    goToTime(span[0] + share * (span[1] - span[0]));
  }

  function draw(run, now, strips) {
    const axis = timeAxis(run);
    const { seconds } = axis;
    const upright = (from, to) => ({ x0: from / seconds, x1: to / seconds, y0: 0, y1: 1, yref: "paper" });
    const alarms = run.alarms.filter(([, to]) => to >= axis.start);
    const marks = run.marks.filter(({ entry }) => entry.time >= axis.start);
    const height = 82 * strips.length + 30;
    const pad = (axis.end - axis.start) / 200;
    span = [axis.start - pad, axis.end + pad];
    const layout = {
      height, margin: { ...MARGINS }, barmode: "stack", bargap: 0.12,
      showlegend: false, dragmode: false, hovermode: "x unified",
      paper_bgcolor: "transparent", plot_bgcolor: "transparent",
      font: { color: colour("soft"), size: 11, family: getComputedStyle(element).fontFamily },
      hoverlabel: { bgcolor: colour("card"), bordercolor: colour("line"), font: { color: colour("ink") } },
      xaxis: {
        range: span.map((time) => time / seconds), anchor: `y${strips.length > 1 ? strips.length : ""}`, tickangle: 0,
        ...ticks(run, axis, Math.max(2, Math.min(9, Math.round(element.clientWidth / 90)))),
        fixedrange: true, showgrid: false, zeroline: false, showspikes: false,
      },
      shapes: [
        ...alarms.map(([from, to]) => (
          { ...upright(from, to), type: "rect", layer: "below", fillcolor: colour("alarm-wash"), line: { width: 0 } })),
        ...marks.map(({ entry: { time } }) => (
          { ...upright(time, time), type: "line", line: { color: colour("accent"), width: 1.5 } })),
      ],
      annotations: [],
    };
    const shareOf = (time) => (time - axis.start) / (axis.end - axis.start);
    // The latest alarm is labelled at its end, or as near to that as the strip's title allows.
    const clearOfTitle = Math.min(0.98, 280 / (element.clientWidth - MARGINS.l - MARGINS.r));
    layout.annotations.push(...alarms.slice(-1).map(([from, to]) => caption(
      `<b>alarm for ${duration(to - from)}</b>`, 1 - 8 / height, "alarm",
      { x: Math.max(clearOfTitle, shareOf(to) - 0.02), xanchor: "right" })));
    // An end is labelled before its line and a start after it, unless the edge is in the way.
    const isLabelledBefore = (label, time) => shareOf(time) > (label.endsWith("start") ? 0.85 : 0.15);
    layout.annotations.push(...marks.slice(-6).map(({ label, entry: { time } }, index) => caption(
      `<b>${label}</b>`, 1 - (34 + 15 * (index % 3)) / height, "accent",
      { x: time / seconds, xref: "x", xanchor: isLabelledBefore(label, time) ? "right" : "left", bgcolor: colour("card") })));
    const traces = strips.flatMap(({ title, traces, ...yaxis }, index) => {
      const suffix = index ? index + 1 : "";
      const top = 1 - index / strips.length;
      layout[`yaxis${suffix}`] = {
        domain: [Math.max(0, top - 1 / strips.length), top - 30 / height], rangemode: "tozero", nticks: 3,
        fixedrange: true, gridcolor: colour("line"), zerolinecolor: colour("faint"), hoverformat: ",.3~r",
        ...(traces.every((trace) => trace.y.every((value) => !value)) && { range: [0, 1], dtick: 1 }),
        ...yaxis,
      };
      layout.shapes.push({
        ...upright(now, now), yref: `y${suffix} domain`, type: "line", line: { color: colour("ink"), width: 1.5, dash: "dot" },
      });
      layout.annotations.push(caption(title, top - 8 / height, "ink", { x: 0.01, xanchor: "left" }));
      return traces.map((trace) => ({ ...trace, x: trace.x.map((time) => time / seconds), yaxis: `y${suffix}` }));
    });
    Plotly.react(element, traces, layout, { displayModeBar: false, responsive: true });
  }
  return { element, draw };
}

const caption = (text, y, tint, side) => ({
  text, y, xref: "paper", ...side, yref: "paper", yanchor: "top", showarrow: false, borderpad: 1,
  font: { color: colour(tint), size: 12 },
});

function progressPanel(goToTime) {
  const figures = html("div");
  const chart = stripChart(goToTime);
  const element = html("section", { class: "progress" }, heading("Recovery and throughput"), figures, chart.element);

  function show(run, moment) {
    figures.replaceChildren(tiles([
      [moment.actors, "actor", "actors"],
      [moment.knots, "knot", "knots"],
      [moment.recoveries, "recovery", "recoveries"],
      [moment.broken, "broken", "broken"],
      [moment.completed, "turn done", "turns done"],
    ].map(([count, one, many]) => [soft(count === 1 ? one : many), count])));
    const recoveries = charted(run).map((each) => [each.time, each.recoveries]);
    const most = Math.max(1, ...recoveries.map(([, count]) => count));
    chart.draw(run, moment.time, [
      {
        title: "recoveries in progress", range: [0, most * 1.1], tickvals: [0, most],
        traces: [lineTrace("in progress", recoveries, "recovery", "hv")],
      },
      {
        title: "turns completed a second",
        traces: [rateTrace("a second", run.throughput, timeAxis(run), "good")],
      },
    ]);
  }
  return { element, show };
}
