"use strict";
// What the page's scripts share. They are joined into one, which starts with this file.

function duration(nanoseconds, digits = 6) {
  const [scale, unit] = nanoseconds >= 1e9 ? [1e9, "s"] : nanoseconds >= 1e6 ? [1e6, "ms"] : [1e3, "us"];
  return nanoseconds ? +(nanoseconds / scale).toPrecision(digits) + unit : "0";
}
