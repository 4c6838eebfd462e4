// Confirmation before a change that cannot be undone, and the keyboard's way to the search box.
const dialog = document.querySelector("#confirm");

addEventListener("submit", (event) => {
  const form = event.target;
  if (!form.dataset.confirm) return;
  event.preventDefault();
  dialog.querySelector("p").textContent = form.dataset.confirm;
  dialog.querySelector("[value=yes]").textContent = form.querySelector("button").textContent;
  dialog.returnValue = "";
  dialog.onclose = () => dialog.returnValue === "yes" && form.submit();
  dialog.showModal();
});

addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.matches("input, select")) return;
  event.preventDefault();
  document.querySelector("#search").focus();
});
