// Times one step of a wasm export beside onnxruntime-web, for platforms.py. Times are in ms.
import { readFileSync } from "node:fs";
import { createRequire } from "node:module";
import { pathToFileURL } from "node:url";

const job = JSON.parse(process.argv[2]);
const feeds = {};
for (const [name, shape] of Object.entries(job.shapes)) {
  const length = shape.reduce((a, b) => a * b, 1);
  feeds[name] = Float32Array.from({ length }, (_, i) => Math.sin(i * i));
}

async function started(make) {
  const start = performance.now();
  const run = await make();
  return { run, results: await run(), start: performance.now() - start, times: [] };
}

const ours = await started(async () => {
  const model = await (await import(pathToFileURL(job.ours))).load();
  return () => model.run(feeds);
});
const theirs = await started(async () => {
  const ort = createRequire(job.packages + "/")("onnxruntime-web");
  ort.env.wasm.numThreads = 1;
  const session = await ort.InferenceSession.create(readFileSync(job.model), { logSeverityLevel: 4 });
  const tensors = {};
  for (const name in feeds) tensors[name] = new ort.Tensor(feeds[name], job.shapes[name]);
  for (const [name, number] of Object.entries(job.constants)) {
    tensors[name] = new ort.Tensor(BigInt64Array.of(BigInt(number)), []);
  }
  return () => session.run(tensors);
});

// They take turns. The first rounds only let the engine optimize the code.
for (let round = -5; round < 10; round++) {
  for (const { run, times } of [ours, theirs]) {
    for (const end = performance.now() + 100 * job.seconds; performance.now() < end; ) {
      const start = performance.now();
      await run();
      if (round >= 0) times.push(performance.now() - start);
    }
  }
}

const median = ({ times }) => times.sort((a, b) => a - b)[times.length >> 1];
const errors = Object.entries(ours.results).map(([name, y]) => {
  const expected = theirs.results[name].data;
  const largest = (values) => values.reduce((a, b) => Math.max(a, Math.abs(b)), 0);
  return largest(y.map((value, i) => value - expected[i])) / Math.max(largest(expected), 1);
});
console.log(
  JSON.stringify({
    ours: median(ours),
    theirs: median(theirs),
    ourStart: ours.start,
    theirStart: theirs.start,
    error: Math.max(...errors),
  }),
);
