// The nodes of spread domains, their shares, and which of them the page covers.

function nodesPanel() {
  const list = html("ul");
  const note = "A hosted kind’s pending and dead calls are the whole domain’s. The other figures are of the marked nodes.";
  const element = html("section", { class: "nodes" }, heading("Nodes"), list, html("p", { class: "soft" }, note));

  const draw = onChange((nodes, isLive) => list.replaceChildren(...nodes.map(({ domain, node, state, partitions, here }) => {
    const all = nodes.reduce((sum, each) => sum + (each.domain === domain ? each.partitions : 0), 0);
    return html("li", { class: here ? "here" : "" },
      html("div", { class: "name" }, html("code", {}, node), " ", here && html("b", {}, isLive ? "this node" : "recorded")),
      html("meter", { max: all, value: partitions, "aria-label": `The share of ${node}` }),
      html("div", { class: "figures" }, html("span", { class: `state ${state}` }, state), " ",
        soft(`${whole(100 * partitions / all)}% (${partitions} of ${all})`)));
  })));

  function show(run, moment) {
    draw(moment.nodes.map(({ version, ...shown }) => shown), Boolean(run.live));
    element.hidden = !moment.nodes.length;
  }
  return { element, show };
}
