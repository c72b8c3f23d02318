// Puts the times of each death into its headline and its event. Only the browser knows its zone.

function withTimesOfDeath(run) {
  // The bounds are rounded outwards, so that they stay true.
  const rounded = (round, time) => round(run.unix_time + time) - run.unix_time;

  function when({ after, before }) {
    const [from, to] = [rounded(Math.floor, after), rounded(Math.ceil, before ?? after)];
    const withDay = dayOf(run, from) !== dayOf(run, to);
    const stamp = (time) => toTheSecond(run, time + 0.01) + (withDay ? ` on ${dayOf(run, time + 0.01)}` : "");
    return before === null ? `after ${stamp(from)}` : `between ${stamp(from)} and ${stamp(to)}`;
  }

  const moments = run.moments.map((moment) =>
    (moment.death ? { ...moment, headline: `${moment.headline} ${when(moment.death)}` } : moment));
  const marks = run.marks.map((mark) => {
    const moment = moments.find((each) => each.death && each.id === mark.entry.moment);
    return moment ? { ...mark, entry: { ...mark.entry, text: `${moment.headline}.` } } : mark;
  });
  return { ...run, moments, marks };
}
