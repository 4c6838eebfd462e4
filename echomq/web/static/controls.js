// Guards against a change that was not meant, and the keyboard's way to the search box.
const dialog = document.querySelector("#confirm");
let confirmed = null;

// By a double click's second half, the button may have become its opposite, a dialog's, or a link away.
addEventListener("click", (event) => {
  const isChange = event.target.closest('form[method="post"] :is(button, .button), dialog button');
  if (isChange && (event.detail > 1 || event.target.closest(".gone"))) event.preventDefault();
});

addEventListener("submit", (event) => {
  const { target: form, submitter } = event;
  const question = submitter?.dataset.confirm ?? form.dataset.confirm;
  if (!question || form === confirmed) return;
  event.preventDefault();
  dialog.querySelector("p").textContent = question;
  dialog.querySelector("[value=yes]").textContent = (submitter ?? form.querySelector("button")).textContent;
  dialog.returnValue = "";
  dialog.onclose = () => {
    confirmed = form;
    if (dialog.returnValue === "yes") form.requestSubmit(submitter);
    confirmed = null;
  };
  dialog.showModal();
});

addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.matches("input, select, textarea")) return;
  event.preventDefault();
  document.querySelector("#search").focus();
});
