// Runs a wasm export as example.c runs an object: node files.mjs NAME.mjs IN OUT...
// A stream gets blocks of uneven sizes, and every other one is given its output arrays.
import { readFileSync, writeFileSync } from "node:fs";
import { pathToFileURL } from "node:url";

const [script, source, ...targets] = process.argv.slice(2);
const model = await (await import(pathToFileURL(script))).load();
const product = (sizes) => sizes.reduce((a, b) => a * b, 1);
const outer = (x) => product(x.shape.slice(0, x.axis ?? 0));
const inner = (x) => product(x.shape.slice((x.axis ?? -1) + 1));
let left = new Uint8Array(readFileSync(source));

function take(x, count) {
  const size = count * globalThis[x.type].BYTES_PER_ELEMENT;
  const array = new globalThis[x.type](left.slice(0, size).buffer);
  left = left.subarray(size);
  return array;
}

const written = model.outputs.map(() => []);
function give(results) {
  model.outputs.forEach((y, i) => {
    const frames = model.frames?.[y.name] ?? 1;
    for (let frame = 0; frame < frames; frame++) {
      for (let row = 0; row < outer(y); row++) {
        const start = (row * frames + frame) * inner(y);
        written[i].push(new Uint8Array(results[y.name].slice(start, start + inner(y)).buffer));
      }
    }
  });
}

const fixed = model.inputs.filter((x) => x.axis === undefined);
const feeds = Object.fromEntries(fixed.map((x) => [x.name, take(x, inner(x))]));
if (model.run) {
  give(model.run(feeds));
} else {
  const timed = model.inputs.filter((x) => x.axis !== undefined);
  const bytesOf = (x) => outer(x) * inner(x) * globalThis[x.type].BYTES_PER_ELEMENT;
  const frameBytes = timed.reduce((total, x) => total + bytesOf(x), 0);
  for (let turn = 0; left.length; turn++) {
    const frames = Math.min([3, 0, 1, 130, 7, 64, 2][turn % 7], left.length / frameBytes);
    for (const x of timed) feeds[x.name] = new globalThis[x.type](outer(x) * frames * inner(x));
    for (let frame = 0; frame < frames; frame++) {
      for (const x of timed) {
        for (let row = 0; row < outer(x); row++) {
          feeds[x.name].set(take(x, inner(x)), (row * frames + frame) * inner(x));
        }
      }
    }
    give(model.push(feeds, turn % 2 ? model.room(frames) : undefined));
  }
  give(model.flush());
}
targets.forEach((path, i) => writeFileSync(path, Buffer.concat(written[i])));
