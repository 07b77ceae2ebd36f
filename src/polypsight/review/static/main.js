// Hash router: selects the library page, a recording's review page, or the live page.

import { registerDropHandlers, showLibraryPage } from "./library.js";
import { showLivePage } from "./live.js";
import { showReviewPage } from "./review.js";

let pageController = new AbortController();

function handleRoute() {
  pageController.abort();
  pageController = new AbortController();
  const { signal } = pageController;
  const [name, frame] = location.hash.slice(1).split("/");
  if (name === "live") showLivePage(signal);
  else if (name) showReviewPage(encodeURIComponent(name), Number.parseInt(frame), signal);
  else showLibraryPage(signal);
}

addEventListener("hashchange", handleRoute);
// Blur a clicked button, so that Space starts playback instead of activating the button again.
addEventListener("click", (event) => event.detail && event.target.closest("button")?.blur());
registerDropHandlers();
handleRoute();
