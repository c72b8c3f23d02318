// What every panel gets from the page: a way to jump to it, and a word on a list that is folded.

/** A button for each panel's question, while it is on show. Call `show` after the panels' own. */
function questions(panels) {
  const buttons = panels.map(({ element, question }) => {
    const onclick = () => {
      element.scrollIntoView();
      element.querySelector("input[type=search]")?.focus({ preventScroll: true });
    };
    return html("button", { class: "control", onclick }, question);
  });
  const show = () => buttons.forEach((button, index) => { button.hidden = panels[index].element.hidden; });
  return { element: html("nav", { "aria-label": "Questions" }, buttons), show };
}

/** A list that scrolls can look whole, so it is followed by a button that counts the rest and unfolds it. */
function markFolds(article) {
  const buttons = new WeakMap();

  function buttonOf(list) {
    const onclick = () => {
      list.classList.toggle("unfolded");
      mark();
      if (!list.classList.contains("unfolded")) list.scrollIntoView({ block: "nearest" });
    };
    if (!buttons.has(list)) list.after(buttons.set(list, html("button", { class: "fold", onclick })).get(list));
    return buttons.get(list);
  }

  function mark() {
    for (const list of article.querySelectorAll(".rows, .cards, .spans, .lookup ul")) {
      const isUnfolded = list.classList.contains("unfolded");
      const isCut = list.scrollHeight > list.clientHeight + 1;
      if (!isCut && !buttons.has(list)) continue;
      const end = list.getBoundingClientRect().bottom - list.scrollTop + 1;
      const items = [...(list.querySelector("tbody") ?? list).children];
      const below = items.filter((item) => item.getBoundingClientRect().bottom > end).length;
      const text = isUnfolded ? "Show fewer" : `Show ${below ? `${whole(below)} ` : ""}more`;
      const button = buttonOf(list);
      button.hidden = !isCut && !isUnfolded;
      if (button.textContent !== text) button.textContent = text;
    }
    changes.takeRecords(); // these are its own
  }

  const changes = new MutationObserver(mark);
  changes.observe(article, { childList: true, subtree: true });
  article.addEventListener("toggle", mark, { capture: true });
  addEventListener("resize", mark);
}
