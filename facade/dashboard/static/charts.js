// Charts over time. plotly.js reads its labels as markup, so it is never given a user's text.

const BARS = 60;
const MARGINS = { l: 44, r: 12, t: 4, b: 24 };
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

/** A run's span, in the unit that suits its length. */
function timeAxis(run) {
  const [start, last] = [run.moments[0].time, run.moments.at(-1).time];
  const end = Math.max(last, start + 1e-3);
  const [seconds, unit] = end - start > 3 * 3600 ? [3600, "h"] : end - start > 180 ? [60, "min"] : [1, "s"];
  return { start, end, seconds, unit };
}

/** What a running total gains in each of some equal stretches, so that the bars add up to it. */
function gains(points, { start, end }, bars) {
  const width = (end - start) / bars;
  const heights = Array(bars).fill(0);
  const barAt = (time) => Math.min(bars - 1, Math.floor((time - start) / width));
  points.slice(1).forEach(([to, total], index) => {
    const [from, before] = points[index];
    const gain = total >= before ? total - before : total; // a restart counts from nothing
    for (let bar = barAt(from); bar <= barAt(to); bar++) {
      const overlap = Math.min(to, start + (bar + 1) * width) - Math.max(from, start + bar * width);
      heights[bar] += to > from ? gain * Math.max(0, overlap) / (to - from) : gain;
    }
  });
  return { width, heights, times: heights.map((_, bar) => start + (bar + 0.5) * width) };
}

function barTrace(name, points, axis, tint, { perSecond = false } = {}) {
  // With more bars than samples, one task would show as several fractions.
  const bars = perSecond ? BARS : Math.min(BARS, Math.max(8, points.length));
  const { width, heights, times } = gains(points, axis, bars);
  return {
    name, type: "bar", x: times, y: heights.map((height) => (perSecond ? height / width : height)),
    marker: { color: colour(tint) },
  };
}

const lineTrace = (name, points, tint, shape = "linear") => ({
  name, type: "scatter", mode: "lines", x: points.map(([time]) => time), y: points.map(([, value]) => value),
  line: { color: colour(tint), width: 2, shape }, fill: "tozeroy", fillcolor: `${colour(tint)}22`,
});

/** Strips that share a time axis. A click goes to that time. */
function stripChart(goToTime) {
  const element = html("div", { class: "chart", onpointerdown: pick });
  let span;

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
        range: span.map((time) => time / seconds), ticksuffix: ` ${axis.unit}`,
        anchor: `y${strips.length > 1 ? strips.length : ""}`, hoverformat: ".2f", tickangle: 0,
        nticks: Math.min(9, Math.round(element.clientWidth / 70)),
        fixedrange: true, showgrid: false, zeroline: false, showspikes: false,
      },
      shapes: [
        ...alarms.map(([from, to]) => (
          { ...upright(from, to), type: "rect", layer: "below", fillcolor: colour("alarm-wash"), line: { width: 0 } })),
      ],
      annotations: alarms.slice(-1).map(([from, to]) => caption(
        `<b>alarm for ${duration(to - from)}</b>`, 1 - 8 / height, "alarm", { x: 0.98, xanchor: "right" })),
    };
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
  text, y, ...side, xref: "paper", yref: "paper", yanchor: "top", showarrow: false, borderpad: 1,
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
    const series = (field) => run.moments.map((each) => [each.time, each[field]]);
    const most = Math.max(1, ...run.moments.map((each) => each.recoveries));
    chart.draw(run, moment.time, [
      {
        title: "recoveries in progress", range: [0, most * 1.1], tickvals: [0, most],
        traces: [lineTrace("in progress", series("recoveries"), "recovery", "hv")],
      },
      {
        title: "turns completed a second",
        traces: [barTrace("a second", series("completed"), timeAxis(run), "good", { perSecond: true })],
      },
    ]);
  }
  return { element, show };
}
