// node browser.mjs CHROMIUM URL STEPS: picks each step's files on the page, and prints what the page then shows.
// Before that, a step may `open` another address, or `copy` one file over another.
import { copyFileSync } from "node:fs";
import { chromium } from "playwright-core";

const [executablePath, url, steps] = process.argv.slice(2);
const args = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"];
const browser = await chromium.launch({ executablePath, args });
try {
  const page = await browser.newPage({ viewport: { width: 1024, height: 820 } });
  const [requests, errors, states] = [[], [], []];
  page.on("request", (request) => requests.push(request.url()));
  page.on("pageerror", (error) => errors.push(error.message));
  await page.addInitScript(recordDrawing);
  await visit(page, url);
  for (const { open, copy, screenshot, ...files } of JSON.parse(steps)) {
    if (open) await visit(page, new URL(open, url).href);
    if (copy) copyFileSync(...copy);
    for (const [id, path] of Object.entries(files)) {
      await page.setInputFiles(`#${id}`, path);
      await page.waitForSelector("#photo:enabled");
    }
    if (screenshot) await page.screenshot({ path: screenshot });
    states.push(
      await page.evaluate(() => ({
        status: document.querySelector("#status").textContent,
        items: Array.from(document.querySelectorAll("li"), (item) => [item.textContent, item.title]),
        calls: window.calls,
        markup: document.querySelectorAll("li *").length,
        canvas: document.querySelector("canvas").toDataURL().split(",")[1],
      })),
    );
  }
  console.log(JSON.stringify({ requests, errors, states }));
} finally {
  await browser.close();
}

async function visit(page, address) {
  await page.goto(address);
  await page.waitForFunction(() => document.querySelector("#status").textContent !== "Loading…");
}

// Keeps the calls that drew boxes and labels since the photo was last drawn.
function recordDrawing() {
  const methods = CanvasRenderingContext2D.prototype;
  for (const name of ["getImageData", "strokeRect", "fillRect", "fillText"]) {
    const original = methods[name];
    methods[name] = function (...values) {
      if (name === "getImageData") window.calls = [];
      else window.calls?.push([name, ...values]);
      return original.apply(this, values);
    };
  }
}
