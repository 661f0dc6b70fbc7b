// $stamp. A new export replaces this file.

/** Arrays are flat and row-major. A float16 is its bit pattern, and a bool is 0 or 1. */
export interface Inputs {
$inputs
}

export interface Outputs {
$outputs
}

export interface Tensor {
  readonly name: string;
  /** The name of its array's class, such as "Float32Array". */
  readonly type: string;
  readonly shape: readonly number[];
  /** That of time, in a stream. A push may have any length along it. */
  readonly axis?: number;
}

/** A call that is refused throws an Error that says why. */
export interface Model {
  readonly inputs: readonly Tensor[];
  readonly outputs: readonly Tensor[];
$calls}

/**
 * Gives a new instance, with memory of its own. By default it reads $prefix.wasm from beside
 * $prefix.mjs. An AudioWorklet cannot fetch, so send it the bytes.
 */
export function load(
  source?: ArrayBuffer | ArrayBufferView | WebAssembly.Module | URL | string,
): Promise<Model>;
