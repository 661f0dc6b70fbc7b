// $stamp. A new export replaces this file.
//
// Runs $prefix.wasm in a browser, a worker, an AudioWorklet or Node. $prefix.d.ts has the details.

const FACTS = $facts;

const ALIGNMENT = 64;
const PAGE_BYTES = 65536;

export async function load(source = new URL("./$prefix.wasm", import.meta.url)) {
  const isCode =
    source instanceof WebAssembly.Module ||
    ArrayBuffer.isView(source) ||
    source[Symbol.toStringTag] === "ArrayBuffer";
  const loaded = await WebAssembly.instantiate(isCode ? source : await download(source));
  const { exports } = loaded.instance ?? loaded;
  if (!exports[FACTS.heap]) {
    throw new Error("$prefix.wasm and $prefix.mjs are from different exports. Copy both again.");
  }
  return new Model(exports);
}

async function download(url) {
  if (url.protocol === "file:" && globalThis.process?.versions?.node) {
    const files = "node:fs/promises"; // In a variable, so that bundlers leave it alone.
    return (await import(/* @vite-ignore */ /* webpackIgnore: true */ files)).readFile(url);
  }
  const response = await fetch(url);
  if (!response.ok) throw new Error("Cannot fetch " + url + ": status " + response.status + ".");
  return response.arrayBuffer();
}

function check(status) {
  if (status !== 0) throw new Error(FACTS.messages[status - FACTS.leastStatus]);
}

/** An input or an output, and its place in the module's memory. */
class Port {
  constructor(facts, side) {
    Object.assign(this, facts);
    this.title = "The " + side + " " + JSON.stringify(facts.name);
    this.Array = globalThis[facts.type];
    this.elements = facts.shape.reduce((product, size) => product * size, 1);
  }

  /** Its array among `arrays`. An input of floats may be any array of them. */
  find(arrays, isInput) {
    const array = arrays?.[this.name];
    if (array === undefined) throw new TypeError(this.title + " is missing.");
    const type = array?.[Symbol.toStringTag];
    const isFloats = Array.isArray(array) || type === "Float32Array" || type === "Float64Array";
    const takesFloats = isInput && (this.type === "Float32Array" || this.type === "Float64Array");
    if (type === this.type || (isFloats && takesFloats)) return array;
    throw new TypeError(this.title + " must be a flat " + this.type + ".");
  }

  refuse(array, wanted) {
    throw new RangeError(this.title + " has " + array.length + " elements, and needs " + wanted + ".");
  }
}

/** One instance of the module. Its own memory comes first, and the arrays follow. */
class Instance {
  constructor(exports) {
    this.exports = exports;
    this.memory = exports[FACTS.heap].value;
    this.inputs = FACTS.inputs.map((facts) => new Port(facts, "input"));
    this.outputs = FACTS.outputs.map((facts) => new Port(facts, "output"));
  }

  /** Gives each port room for so many elements, with `spare` bytes after them. */
  place(elementsOf, spare = 0) {
    const ports = [...this.inputs, ...this.outputs];
    const align = (address) => Math.ceil(address / ALIGNMENT) * ALIGNMENT;
    let end = align(this.memory + FACTS.memoryBytes);
    const addresses = ports.map((port) => {
      const address = end;
      end = align(end + elementsOf(port) * port.Array.BYTES_PER_ELEMENT);
      return address;
    });
    const { memory } = this.exports;
    memory.grow(Math.max(Math.ceil((end + spare - memory.buffer.byteLength) / PAGE_BYTES), 0));
    ports.forEach((port, index) => {
      port.view = new port.Array(memory.buffer, addresses[index], elementsOf(port));
    });
    return end;
  }

  init() {
    check(this.exports.init(this.memory, FACTS.memoryBytes));
  }
}

const describe = ({ name, type, shape, axis }) => ({ name, type, shape: [...shape], axis });

$instance
