// Each quota's last window, and each tenant's use and waits.

const quotaAmount = (amount = 0) => (amount >= 100 ? whole(amount) : rounded(amount));

function quotaCard({ address, per, limits, used, owed, paused_for, waiting, tenants, omitted }) {
  const names = Object.keys(limits);
  const cells = (tag, texts) => html("tr", {}, texts.map((text) => html(tag, tag === "th" ? { scope: "col" } : {}, text)));
  const amountIn = (amounts, name) => quotaAmount(Object.hasOwn(amounts, name) ? amounts[name] : 0);
  return html("div", { class: "quota" },
    html("h4", {}, address, " ", soft(`in the last ${duration(per)}, with ${whole(waiting)} waiting`)),
    paused_for > 0 && html("p", { class: "caveats" }, `Paused for ${duration(paused_for)} after a 429.`),
    html("div", { class: "limits" }, names.map((name) => html("label", {},
      `${amountIn(used, name)} of ${quotaAmount(limits[name])} ${name}`, owed[name] > 0 && ` (${quotaAmount(owed[name])} owed)`,
      html("meter", { max: limits[name], value: used[name] ?? 0 })))),
    tenants.length > 0 && html("table", {},
      html("thead", {}, cells("th", ["tenant", ...names, "waiting", "oldest wait", "refused"])),
      html("tbody", {}, tenants.map((each) => cells("td", [
        [each.tenant || "(no tenant)", " ", soft(`from ${each.domain}`)],
        ...names.map((name) => amountIn(each.used, name)),
        whole(each.waiting), each.waiting ? age(each.waited) : "", whole(each.refused),
      ])))),
    omitted > 0 && html("p", { class: "soft" }, `${whole(tenants.length)} of ${whole(tenants.length + omitted)} tenants are listed: those that ask most.`));
}

function quotasPanel() {
  const [list, note] = [html("div", { class: "rows" }), html("p", { class: "soft" })];
  const element = html("section", { class: "quotas" }, heading("Quotas"), list, note);
  const draw = onChange((quotas) => list.replaceChildren(...quotas.map(quotaCard)));

  function show(run, { quotas, quotas_omitted }) {
    draw(quotas);
    note.textContent = quotas_omitted ? `${whole(quotas.length)} of ${whole(quotas.length + quotas_omitted)} quotas are listed: those with the most waiters.` : "";
    element.hidden = !quotas.length;
  }
  return { element, show };
}
