// Keeps each table open or folded, as the reader left it, when the page reloads.
for (const fold of document.querySelectorAll("details")) {
  const heading = fold.closest("section")?.querySelector("h2");
  const key = [heading, fold.querySelector("h3")].map((part) => part?.firstChild.data).join("/");
  fold.open = JSON.parse(sessionStorage.getItem(key)) ?? fold.open;
  fold.querySelector("summary").onclick = () => sessionStorage.setItem(key, !fold.open);
}
