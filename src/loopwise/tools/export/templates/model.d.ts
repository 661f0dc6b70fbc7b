
  /** Gives new arrays, or else fills and returns `results`. It then allocates nothing. */
  run(feeds: Inputs, results?: Outputs): Outputs;

  /** Restarts any random draws: the runs that follow equal those of lw.compile(model, seed=seed). */
  seed(seed: number | bigint): void;
