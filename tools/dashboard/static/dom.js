// Building elements, and formatting figures. Strings only ever become text nodes.

function build(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else element.setAttribute(name, value);
  }
  element.append(...children.flat().filter(Boolean));
  return element;
}

const html = (tag, attributes = {}, ...children) =>
  build(document.createElement(tag), attributes, children);

const svg = (tag, attributes = {}, ...children) =>
  build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const soft = (text) => html("span", { class: "soft" }, text);

const heading = (title, note, ...controls) =>
  html("div", { class: "heading" }, html("h3", {}, title, note && " ", note && soft(note)), controls);

const terms = (pairs, attributes = {}) =>
  html("dl", attributes, pairs.map(([name, value]) =>
    html("div", {}, html("dt", {}, name), html("dd", {}, value))));

const tiles = (pairs) => terms(pairs.map(([name, count]) => [name, whole(count)]), { class: "tiles" });

const legend = (items) =>
  html("ul", { class: "legend soft" }, items.map(([mark, name]) => html("li", {}, mark, name)));

/** Wraps `draw` so that it runs only when its data differ, which spares focus and tooltips. */
function onChange(draw) {
  let drawn;
  return (...data) => {
    const key = JSON.stringify(data);
    if (key !== drawn) draw(...data);
    drawn = key;
  };
}

const whole = (number) => Math.round(number).toLocaleString("en");
const rounded = (number) => number.toLocaleString("en", { maximumSignificantDigits: 3 });

function duration(seconds) {
  if (seconds && seconds < 0.9995) return `${rounded(1000 * seconds)} ms`;
  if (seconds < 90) return `${rounded(seconds)} s`;
  return seconds < 5400 ? `${whole(seconds / 60)} min` : `${rounded(seconds / 3600)} h`;
}

/** Like `duration`, but exact to the second, so that it can be seen to count. */
function age(seconds) {
  if (seconds < 60) return seconds < 10 ? duration(Math.max(0, seconds)) : `${Math.floor(seconds)} s`;
  const [hours, minutes, rest] = [seconds / 3600, seconds / 60 % 60, seconds % 60].map(Math.floor);
  return `${hours ? `${whole(hours)} h ` : ""}${minutes} min ${rest} s`;
}

const inWords = (options) => {
  const format = new Intl.DateTimeFormat("en-GB", options);
  return (run, time) => format.format(1000 * (run.unix_time + time));
};
const HOUR_AND_MINUTE = { hour: "2-digit", minute: "2-digit" };
const toTheMinute = inWords(HOUR_AND_MINUTE);
const toTheSecond = inWords({ ...HOUR_AND_MINUTE, second: "2-digit" });
const timeOfDay = inWords({ ...HOUR_AND_MINUTE, second: "2-digit", fractionalSecondDigits: 3 });
const dayOf = inWords({ day: "numeric", month: "short" });
const dateAndZone = inWords({ day: "numeric", month: "short", year: "numeric", timeZoneName: "short" });
const spansDays = (run) => dateAndZone(run, run.moments[0].time) !== dateAndZone(run, run.moments.at(-1).time);

/** The time of day if the run has one, or else the time since it began. */
function clock(run, time) {
  if (run.unix_time !== null) return timeOfDay(run, time);
  if (time < 60) return `${time.toFixed(2)} s`;
  const [hours, minutes, seconds] = [time / 3600, time / 60 % 60, time % 60].map(Math.floor);
  return hours ? `${hours} h ${minutes} min` : `${minutes} min ${seconds} s`;
}

/** For a row of a list: with the day too, if the run has more than one. */
function stamper(run) {
  const withDay = run.unix_time !== null && spansDays(run);
  return (item) => ({ ...item, stamp: `${withDay ? `${dayOf(run, item.time)} ` : ""}${clock(run, item.time)}` });
}
