// Numbers as the label's column spells them. `mislabel/files/number_style.py` finds that style, and writes it.

const numberStyle = report.numberStyle ?? { mark: ".", group: "", decimals: 0, positive: ["", ""] };

function spelledNumber(label) {
  const { mark, group, decimals, positive, negative } = numberStyle;
  const [, minus, whole, fraction = ""] = /^(-?)(\d+)(?:\.(\d+))?$/.exec(label) ?? [];
  if (!whole) return label.replace(".", mark);
  const [before, after] = minus ? (negative ?? [`-${positive[0].replace("+", "")}`, positive[1]]) : positive;
  const parts = [whole.replace(/\B(?=(\d{3})+$)/g, group), fraction.padEnd(decimals, "0")];
  return before + parts.filter(Boolean).join(mark) + after;
}

/** The label that a typed text stands for, or null if it is no number or could be either of two. */
function typedNumber(text) {
  const { mark, group, positive } = numberStyle;
  const other = mark === "." ? "," : ".";
  let bare = positive
    .reduce((rest, unit) => rest.replace(unit.trim(), ""), text)
    .trim()
    .replace(/^\((.*)\)$|^(.*)-$|^[-−–](.*)/, (_, ...parts) => `-${(parts[0] ?? parts[1] ?? parts[2]).trim()}`);
  const inGroups = `^[+-]?[1-9]\\d{0,2}([\\s'’${group === other ? other : ""}]\\d{3})+([${mark}]\\d*)?$`;
  if (new RegExp(inGroups).test(bare)) bare = bare.replace(/[\s'’]/g, "").replaceAll(other, "");
  else if (group !== other && !/^[+-]?[1-9]\d{0,2}[.,]\d{3}$/.test(bare)) bare = bare.replace(other, mark);
  if (!new RegExp(`^[+-]?(\\d+[${mark}]?\\d*|[${mark}]\\d+)(e[+-]?\\d+)?$`, "i").test(bare)) return null;
  return labelKind.isValid(labelKind.normal(bare)) ? labelKind.normal(bare) : null;
}

const labelDecimals = Math.max(
  0,
  ...report.labelTexts.slice(0, 1000).map((text) => /\.(\d+)$/.exec(text)?.[1].length ?? 0),
);

/** A prediction with no more decimals than the labels have. Very small ones have an exponent, and stay. */
const likeTheLabels = (text) =>
  Number(Number(text).toFixed(labelDecimals)) ? Number(text).toFixed(labelDecimals) : text;
