import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";
import { button, look, open, play, scene, shown, signIn, texts } from "./browser.mjs";

const { link, markup, other, pid, gate, origin } = scene;

await play(async () => {
  const page = await open(link);
  await shown(page, "h1", markup);
  await shown(page, "p", "Step 20 of 40");
  await shown(page, "figure:has-text('<i>loss</i>') .u-legend", /Value20$/);
  await shown(page, ".log", "last frame");
  assert.deepEqual(await texts(page, ".log > div"), [markup, "red", "last frame"]);
  assert.equal(await page.locator(".log .c1").textContent(), "red");
  await shown(page, ".legend", "Running the command");
  assert.equal(await button(page, "Cancel").count(), 0);
  await look(page, "running");

  process.kill(pid, "SIGSTOP");
  try {
    await shown(page, "#notice", "has not answered since");
  } finally {
    process.kill(pid, "SIGCONT");
  }
  await page.locator("#notice:empty").waitFor({ state: "attached" });

  await page.locator(".log .c1").selectText();
  writeFileSync(gate, "");
  await shown(page, "h1 .pill", "succeeded");
  await shown(page, ".u-legend", /Value10$/);
  await shown(page, ".log", "the end");
  assert.deepEqual(await texts(page, ".log > div"), [markup, "red", "last frame", "the end"]);
  assert.equal(await page.evaluate(() => `${getSelection()}`), "red");

  await page.goto(link.slice(0, -4));
  await shown(page, "p", "or is damaged");
  await page.goto(`${link}/${other}`);
  await shown(page, "h1", "This job cannot be shown");
  await page.getByRole("link", { name: "Sign in" }).click();
  await signIn(page, "wrong");
  await shown(page, ".bad", "not this dispatcher's token");
  await signIn(page);
  await shown(page, ".log", "It printed nothing.");

  const tab = await open(link, page.context());
  await button(tab, "Retry").waitFor();
  await tab.getByRole("link", { name: "Jobs" }).click();
  await shown(tab, "[aria-label=Ended] tr", "quiet");
  await button(tab, "Sign out").click();
  await shown(page, "h1", "Sign in");
  await tab.goto(origin);
  await shown(tab, "h1", "Sign in");
});
