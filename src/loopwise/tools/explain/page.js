// The page is complete without this. It only filters, sorts and shortens the table of kernels.
const FIRST_ROWS = 25;
const [filter, order, total, more] = ["filter", "order", "total", "more"].map(
  (id) => document.getElementById(id),
);
const body = document.querySelector("#kernels tbody");
const rows = [...body.rows].map((row) => ({ row, text: row.textContent.toLowerCase() }));
const timeOf = (some) => some.reduce((sum, { row }) => sum + Number(row.dataset.time), 0);
let shown = FIRST_ROWS;

function update() {
  const wanted = filter.value.trim().toLowerCase();
  const matches = rows.filter(({ text }) => text.includes(wanted));
  matches.sort((a, b) => b.row.dataset[order.value] - a.row.dataset[order.value]);
  body.replaceChildren(...matches.slice(0, shown).map(({ row }) => row));
  const share = (100 * timeOf(matches)) / (timeOf(rows) || 1);
  total.value = `${matches.length} of ${rows.length} timed calls, ${share.toFixed(1)}% of their time`;
  more.hidden = matches.length <= shown;
  more.textContent = `Show more (${matches.length - shown} left)`;
}

filter.oninput = order.onchange = () => {
  shown = FIRST_ROWS;
  update();
};
more.onclick = () => {
  shown *= 4;
  update();
};
document.querySelector(".controls").hidden = false;
update();

for (const figure of document.querySelectorAll("figure")) {
  figure.onpointerover = ({ target }) => {
    if (target.matches("rect")) figure.querySelector("figcaption").textContent = target.textContent;
  };
}
