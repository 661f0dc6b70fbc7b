  /** The input frames that it collects before it computes. */
  readonly chunk: number;
  /** The input frames by which the outputs then trail. */
  readonly latency: number;
  /** How many frames of each output the last push or flush gave. */
  readonly frames: { readonly [name in keyof Outputs]: number };

  /**
   * Takes any number of frames, and gives those that they determine. Joined along time, the results
   * of all pushes and of the flush equal the model's result on the whole input.
   *
   * With `results`, it fills the front of those arrays and returns them, and `frames` says how far.
   * It then allocates nothing, so it is safe in an AudioWorklet. They may be the feeds' own arrays.
   */
  push(feeds: Inputs, results?: Outputs): Outputs;

  /** Makes `results` for pushes of up to so many frames, and reserves memory for those. */
  room(frames: number): Outputs;

  /** Ends the input, gives the frames that are left, and starts afresh. */
  flush(): Outputs;

  /** Forgets the input. */
  reset(): void;
