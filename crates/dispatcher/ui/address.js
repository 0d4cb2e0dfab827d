// All that chooses what is shown is in the address: `#LINK/VIEW?QUERY`. Each part may be left out.

export function address() {
  const [, link = "", view = "", query] = /^#?([^/?]*)\/?([^?]*)\??(.*)/.exec(location.hash) ?? [];
  const scope = link.split(".")[1];
  const linkedJob = scope === "all" ? undefined : scope;
  return { link, linkedJob, view: view || linkedJob || "", query: new URLSearchParams(query) };
}

/** @param {string} name */
export function asked(name) {
  return address().query.get(name) ?? "";
}

/** @param {string} name Its value is a list, with commas. */
export function askedFor(name) {
  return asked(name).split(",").filter(Boolean);
}

/** @typedef {Record<string, string | number | null>} Query Empty values are left out. */

/** @param {Query} query */
export function encode(query) {
  const pairs = Object.entries(query).map(([name, value]) => [name, `${value ?? ""}`]);
  const text = new URLSearchParams(pairs.filter(([, value]) => value)).toString();
  return text && `?${text}`;
}

/**
 * @param {string} view
 * @param {Query} [query]
 */
export function to(view, query = {}) {
  return `#${address().link}/${view}${encode(query)}`;
}

/** @param {Query} changes */
export function here(changes) {
  const { view, query } = address();
  return to(view, { ...Object.fromEntries(query), ...changes });
}

/** @param {Query} changes They take the place of this entry in the history. */
export function change(changes) {
  history.replaceState(null, "", here(changes));
  dispatchEvent(new Event("hashchange"));
}

/**
 * @param {string[]} list
 * @param {string} item
 */
export function toggled(list, item) {
  return (list.includes(item) ? list.filter((it) => it !== item) : [...list, item]).join(",");
}
