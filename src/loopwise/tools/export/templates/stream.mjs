const FIRST_ROOM_BYTES = 1 << 18; // Pushes that fit need no more memory.

const frameElements = (port) => port.outer * port.inner;

/** The most frames that one push of so many may give. A fraction on the way would be allocated. */
function mostFrames(y, frames) {
  const whole = frames + ((FACTS.chunk - (frames % FACTS.chunk)) % FACTS.chunk);
  return (whole / FACTS.chunk) * y.rate + y.backlog;
}

/** Copies the first elements of an output, which it uses up. `subarray` would allocate. */
function copyOut(y, array, count) {
  for (let done = 0; done < count; ) {
    const piece = y.pieces[31 - Math.clz32(count - done)];
    array.set(piece, done);
    done += piece.length;
    if (done < count) y.view.copyWithin(0, piece.length, piece.length + count - done);
  }
}

/** Blocks that are each [outer][length][inner], joined along time. */
function join(y, blocks) {
  const frames = blocks.reduce((total, block) => total + block.count, 0);
  const joined = new y.Array(frames * frameElements(y));
  let done = 0;
  for (let row = 0; row < y.outer; row++) {
    for (const { array, first, count } of blocks) {
      const start = (row * y.frames + first) * y.inner;
      joined.set(array.subarray(start, start + count * y.inner), done);
      done += count * y.inner;
    }
  }
  return joined;
}

class Model {
  inputs = FACTS.inputs.map(describe);
  outputs = FACTS.outputs.map(describe);
  chunk = FACTS.chunk;
  latency = FACTS.latency;
  frames = Object.fromEntries(FACTS.outputs.map(({ name }) => [name, 0]));
  #own;
  #room = 0; // In input frames.
  #numbers; // Two for each output, which the module fills in.
  #calls;
  #arguments; // Those of `process`.

  constructor(exports) {
    this.#own = new Instance(exports);
    const timed = [...this.#own.inputs, ...this.#own.outputs].filter((port) => "axis" in port);
    const widest = Math.max(...timed.map((p) => (frameElements(p) * p.rate) / FACTS.chunk), 1);
    this.#reserve(Math.max(Math.floor(FIRST_ROOM_BYTES / 4 / widest), timed[0]?.frames ?? 1));
    this.#own.init();
  }

  #reserve(frames) {
    if (frames <= this.#room) return;
    const { inputs, outputs, exports, memory } = this.#own;
    const held = inputs.map((x) => ("axis" in x ? undefined : x.view?.slice()));
    const elementsOf = (port) =>
      "axis" in port ? mostFrames(port, frames) * frameElements(port) : port.elements;
    const numbers = this.#own.place(elementsOf, 8 * outputs.length);
    this.#room = frames;
    this.#numbers = new Uint32Array(exports.memory.buffer, numbers, 2 * outputs.length);
    held.forEach((array, i) => array && inputs[i].view.set(array));
    for (const y of outputs) {
      y.pieces = [];
      for (let size = 1; size <= y.view.length; size *= 2) y.pieces.push(y.view.subarray(0, size));
    }
    const given = inputs.map((x) => x.view.byteOffset);
    const results = outputs.flatMap((y, i) => [y.view.byteOffset, numbers + 8 * i]);
    this.#arguments = [memory, 0, ...given, ...results];
    this.#calls = {
      end: () => exports.end(memory, 0, ...given),
      drain: () => exports.drain(memory, ...results),
    };
  }

  push(feeds, results) {
    const { inputs, outputs, exports } = this.#own;
    const frames = this.#lengthOf(feeds);
    for (let i = 0; results && i < outputs.length; i++) {
      const array = outputs[i].find(results, false);
      const most = mostFrames(outputs[i], frames) * frameElements(outputs[i]);
      if (array.length < most) outputs[i].refuse(array, "room for " + most);
    }
    if (frames > this.#room) this.#reserve(Math.max(frames, Math.floor(1.5 * this.#room)));
    for (let i = 0; i < inputs.length; i++) inputs[i].view.set(feeds[inputs[i].name]);
    this.#arguments[1] = frames;
    check(exports.process.apply(null, this.#arguments));
    for (let i = 0; i < outputs.length; i++) {
      const y = outputs[i];
      this.frames[y.name] = this.#numbers[2 * i];
      if (results) copyOut(y, results[y.name], this.#numbers[2 * i] * frameElements(y));
    }
    return results ?? this.#copies();
  }

  room(frames) {
    const arrayFor = (y) => new y.Array(mostFrames(y, frames) * frameElements(y));
    this.#reserve(frames);
    return Object.fromEntries(this.#own.outputs.map((y) => [y.name, arrayFor(y)]));
  }

  flush() {
    const { outputs, exports, memory } = this.#own;
    const blocks = outputs.map(() => []);
    check(this.#calls.end());
    try {
      while (exports.pending(memory)) {
        check(this.#calls.drain());
        outputs.forEach((y, i) => {
          const [first, count] = this.#numbers.subarray(2 * i);
          blocks[i].push({ array: y.view.slice(0, y.elements), first, count });
        });
      }
    } finally {
      this.reset();
    }
    outputs.forEach((y, i) => (this.frames[y.name] = blocks[i].reduce((n, b) => n + b.count, 0)));
    return Object.fromEntries(outputs.map((y, i) => [y.name, join(y, blocks[i])]));
  }

  reset() {
    check(this.#own.exports.reset(this.#own.memory));
  }

  #copies() {
    const copy = (y) => y.view.slice(0, this.frames[y.name] * frameElements(y));
    return Object.fromEntries(this.#own.outputs.map((y) => [y.name, copy(y)]));
  }

  #lengthOf(feeds) {
    const { inputs } = this.#own;
    let frames = -1;
    for (let i = 0; i < inputs.length; i++) {
      const x = inputs[i];
      const array = x.find(feeds, true);
      if (x.axis === undefined || x.elements === 0) {
        if (array.length !== x.elements) x.refuse(array, x.elements);
      } else if (frames >= 0) {
        if (array.length !== frames * frameElements(x)) x.refuse(array, frames * frameElements(x));
      } else {
        if (array.length % frameElements(x)) x.refuse(array, "a multiple of " + frameElements(x));
        frames = array.length / frameElements(x);
      }
    }
    return frames < 0 ? FACTS.chunk : frames;
  }
}
