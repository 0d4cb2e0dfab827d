// Looks at the scene that page.rs has set.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { writeFileSync } from "node:fs";
import { createRequire } from "node:module";

const { chromium } = createRequire(import.meta.url)("playwright-core");
const { origin, token, link, failed, markup, gate, screenshots } = JSON.parse(process.argv[2]);

const browser = await chromium.launch({
  executablePath: execFileSync("which", ["chromium"], { encoding: "utf8" }).trim(),
  args: ["--no-proxy-server", `--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.*`],
});
const troubles = [];

async function open(address) {
  const page = await browser.newPage({ viewport: { width: 1200, height: 800 } });
  page.setDefaultTimeout(120_000);
  page.on("dialog", (dialog) => troubles.push(`a script ran: ${dialog.message()}`));
  page.on("pageerror", (error) => troubles.push(error));
  page.on("console", (line) => /Content Security/.test(line.text()) && troubles.push(line.text()));
  page.on("request", (it) => it.url().startsWith(origin) || troubles.push(it.url()));
  await page.goto(address);
  return page;
}

const shown = (page, selector, text) => page.locator(selector, { hasText: text }).first().waitFor();

/** The least contrast, as WCAG reckons it, of any text against what is behind it. */
function leastContrast() {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const luminance = (colours) => {
    for (const colour of colours) {
      canvas.fillStyle = colour;
      canvas.fillRect(0, 0, 1, 1);
    }
    const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map((it) =>
      it < 11 ? it / 3295 : ((it / 255 + 0.055) / 1.055) ** 2.4,
    );
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const behind = (it) =>
    it ? [...behind(it.parentElement), getComputedStyle(it).backgroundColor] : ["white"];
  const hasText = (it) => [...it.childNodes].some((node) => node.data?.trim());
  const ratios = [...document.querySelectorAll("main *")].filter(hasText).map((it) => {
    const ratio = luminance([...behind(it), getComputedStyle(it).color]) / luminance(behind(it));
    return [Math.max(ratio, 1 / ratio), it.outerHTML];
  });
  return ratios.sort(([a], [b]) => a - b)[0];
}

async function look(page, name) {
  assert.equal(await page.locator("main img, main script, main i, .log b, h1 b, td b").count(), 0);
  for (const colorScheme of ["dark", "light"]) {
    await page.emulateMedia({ colorScheme });
    await page.screenshot({ path: `${screenshots}/${name}-${colorScheme}.png`, fullPage: true });
    const [ratio, element] = await page.evaluate(leastContrast);
    assert.ok(ratio >= 4.5, `${colorScheme}: ${ratio} for ${element}`);
  }
  await page.setViewportSize({ width: 380, height: 800 });
  await page.screenshot({ path: `${screenshots}/${name}-phone.png`, fullPage: true });
  assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), 380);
  await page.setViewportSize({ width: 1200, height: 800 });
}

try {
  const admin = await open(origin);
  await admin.getByLabel("Token").fill("wrong");
  await admin.keyboard.press("Enter");
  await shown(admin, ".bad", "not this dispatcher's token");
  await admin.getByLabel("Token").fill(token);
  await admin.keyboard.press("Enter");
  await shown(admin, "tr", markup);
  await shown(admin, "tr:has-text('next')", "queued");
  const pool = admin.locator(".card", { has: admin.locator("h3", { hasText: "ci-rl" }) });
  assert.match(await pool.innerText(), /Queued\s+1\s+Running\s+1/i);
  await look(admin, "overview");
  await admin.getByRole("link", { name: "broken" }).click();
  await shown(admin, "p", "Hint: ");
  await shown(admin, ".log", "CUDA out of memory");
  await look(admin, "failed");

  const viewer = await open(link);
  await shown(viewer, "h1", markup);
  await shown(viewer, "p", "Step 20 of 40");
  await shown(viewer, "h3", "<i>loss</i>20");
  await shown(viewer, ".log", "last frame");
  const lines = () => viewer.locator(".log > div").allTextContents();
  assert.deepEqual(await lines(), [markup, "red", "last frame"]);
  assert.equal(await viewer.locator(".log .c1").textContent(), "red");
  assert.equal(await viewer.locator(".lane .phase-run").count(), 1);
  await look(viewer, "job");

  await viewer.context().setOffline(true);
  await shown(viewer, "#notice", "does not answer");
  await viewer.context().setOffline(false);
  writeFileSync(gate, "");
  await shown(viewer, "h1 .pill", "succeeded");
  await shown(viewer, "h3", "<i>loss</i>10");
  await shown(viewer, ".log", "the end");
  assert.deepEqual(await lines(), [markup, "red", "last frame", "the end"]);

  await viewer.goto(`${link}/${failed}`);
  await shown(viewer, "h1", "This job cannot be shown");
  await viewer.goto(link.slice(0, -4));
  await shown(viewer, "p", "or is damaged");

  assert.deepEqual(troubles, []);
  console.log("all is well");
} finally {
  await browser.close();
}
