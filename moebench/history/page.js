const charts = document.getElementById("charts");
const { revisions, left, right } = JSON.parse(charts.dataset.axis);
const figures = [...charts.children];
const chosen = (id) => document.getElementById(id)?.value ?? "";

function filter() {
  const words = chosen("words").toLowerCase().split(/\s+/);
  for (const figure of figures) {
    const name = figure.querySelector("figcaption").textContent.toLowerCase();
    const fits = ["kind", "device"].every((key) => !chosen(key) || chosen(key) === figure.dataset[key]);
    figure.hidden = !(fits && words.every((word) => name.includes(word)));
  }
  const shown = figures.filter((figure) => !figure.hidden).length;
  document.getElementById("count").textContent = `${shown} of ${figures.length}`;
}

// Shows the measured revision that is nearest to the pointer. It stays, so that its link can be reached.
function inspect(figure, event) {
  const svg = event.currentTarget;
  const { x } = new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse());
  const readings = figure.dataset.readings.split(";");
  const across = (place) => left + ((right - left) * (place + 0.5)) / revisions.length;
  const place = [...readings.keys()]
    .filter((place) => readings[place])
    .reduce((best, place) => (Math.abs(across(place) - x) < Math.abs(across(best) - x) ? place : best));
  const [label, date, url] = revisions[place];
  const commit = url ? Object.assign(document.createElement("a"), { href: url, textContent: label }) : label;
  const unit = /^\d/.test(readings[place]) ? ` ${figure.dataset.unit}` : "";
  const day = label.startsWith(date) ? "" : ` on ${date}`;
  figure.querySelector("p").replaceChildren(commit, `${day}: ${readings[place]}${unit}`);
  svg.querySelector(".cursor").setAttribute("d", `M${across(place)} 0v130`);
}

for (const figure of figures) {
  for (const type of ["pointermove", "pointerdown"]) {
    figure.querySelector("svg").addEventListener(type, (event) => inspect(figure, event));
  }
}
document.getElementById("filters").addEventListener("input", filter);
// A link from a table must lead to its chart, even if a filter hides it.
addEventListener("hashchange", () => {
  const figure = document.getElementById(location.hash.slice(1));
  if (figure) figure.hidden = false;
  figure?.scrollIntoView();
});
filter();
