// An open page looks for new rows by loading its own file in a hidden frame, which works from
// file:// too. This runs first in that frame, and stops the download if nothing has changed.
{
  const known = parent !== window && window.name.match(/^stoker (.*)/)?.[1];
  // No other site may read the page by framing it.
  const origin = location.protocol === "file:" ? "*" : location.origin;
  const answer = (text) => parent.postMessage(text, origin);
  if (known === document.documentElement.dataset.written) {
    answer("");
    window.stop();
  } else if (known) {
    addEventListener("DOMContentLoaded", () => answer(document.getElementById("data").textContent));
  }
  window.isProbe = Boolean(known);
}
