// Refreshes a page automatically, but never while a dialog is open or a field has focus or edits.

let hasEdits = false;
document.addEventListener("input", () => {
  hasEdits = [...document.querySelectorAll("input")].some((input) => input.value !== input.defaultValue);
});

function isUserBusy() {
  return hasEdits || document.querySelector(":popover-open, input:focus") !== null;
}

const refreshElement = document.querySelector("[data-refresh-seconds]");
if (refreshElement) {
  const { refreshSeconds, refreshUrl } = refreshElement.dataset;
  const timer = setInterval(() => {
    if (isUserBusy()) return;
    clearInterval(timer);
    if (refreshUrl) location.replace(refreshUrl);
    else location.reload();
  }, refreshSeconds * 1000);
}
