"use strict";
const byId = (id) => document.getElementById(id);

const zoom = byId("zoom");
document.addEventListener("click", ({ target }) => {
  if (zoom.open) zoom.close();
  else if (target.matches("img")) {
    zoom.firstElementChild.src = target.src;
    zoom.showModal();
  }
});

// What is packed here was escaped when the page was written, like the rest of it.
async function contentOf(holder) {
  if (holder.content) return holder.content.cloneNode(true);
  const bytes = Uint8Array.from(atob(holder.textContent), (letter) => letter.charCodeAt(0));
  const template = document.createElement("template");
  template.innerHTML = await new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).text();
  return template.content;
}

function browse(grid, filters, detail) {
  const lines = [...grid.tBodies[0].rows];
  let current = -1;

  function filter() {
    const only = filters.elements.only.value;
    const words = filters.elements.words.value.trim().toLowerCase();
    for (const line of lines) {
      const isKind = !only || line.classList.contains(only);
      line.hidden = !isKind || !line.textContent.toLowerCase().includes(words);
    }
    const shown = lines.filter((line) => !line.hidden).length;
    byId("count").textContent = `${shown} of ${lines.length} rows. Choose one to see its trials.`;
  }

  function neighbour(step) {
    let index = current + step;
    while (lines[index]?.hidden) index += step;
    return lines[index] ? index : -1;
  }

  async function open(index) {
    if (!lines[index]) return;
    current = index;
    const content = await contentOf(byId(`data-${index + 1}`));
    if (current !== index) return;
    byId("detail-title").textContent = `Row ${lines[index].cells[0].textContent}`;
    byId("detail-body").replaceChildren(content);
    byId("previous").disabled = neighbour(-1) < 0;
    byId("next").disabled = neighbour(1) < 0;
    history.replaceState(null, "", `#row-${index + 1}`);
    if (!detail.open) detail.showModal();
    detail.scrollTop = 0;
  }

  const follow = () => open(Number(location.hash.replace("#row-", "")) - 1);
  addEventListener("hashchange", follow);
  filters.addEventListener("input", filter);
  filters.addEventListener("submit", (event) => event.preventDefault());
  grid.addEventListener("click", (event) => {
    event.preventDefault();
    open(lines.indexOf(event.target.closest("tr")));
  });
  byId("previous").addEventListener("click", () => open(neighbour(-1)));
  byId("next").addEventListener("click", () => open(neighbour(1)));
  byId("close").addEventListener("click", () => detail.close());
  detail.addEventListener("click", ({ target }) => target === detail && detail.close());
  detail.addEventListener("close", () => history.replaceState(null, "", location.href.split("#")[0]));
  addEventListener("keydown", ({ key, altKey }) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[key];
    if (step && !altKey && detail.open && !zoom.open) open(neighbour(step));
  });
  filter();
  follow();
}

if (byId("grid")) browse(byId("grid"), byId("filters"), byId("detail"));
