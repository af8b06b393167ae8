// CSV text, with cells that no spreadsheet takes for a formula.

const FORMULA = /^(?![+-]\d+([.,]\d+)?$)'*\s*[=+\-@\t\r]/;

const guarded = (text) => (FORMULA.test(text) ? `'${text}` : text);
const unguarded = (text) => (text.startsWith("'") && FORMULA.test(text) ? text.slice(1) : text);

function formatCsv(rows) {
  const cell = (text) => (/[",;\t\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text);
  return rows.map((row) => `${row.map((value) => cell(guarded(String(value)))).join(",")}\r\n`).join("");
}

/** The rows that are not blank. */
function parseCsv(text, delimiter) {
  const cellPattern = new RegExp(` *(?:"((?:[^"]|"")*)" *|([^${delimiter}\r\n]*))(${delimiter}|\r\n?|\n|$)`, "gy");
  const rows = [[]];
  for (const [, quoted, bare, end] of text.matchAll(cellPattern)) {
    rows.at(-1).push(unguarded((quoted?.replaceAll('""', '"') ?? bare).trim().normalize()));
    if (end !== delimiter) rows.push([]);
  }
  return rows.filter((row) => row.some(Boolean));
}
