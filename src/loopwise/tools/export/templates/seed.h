
/* Restarts the random draws: the runs that follow equal those of lw.compile(model, seed=seed).
 * ${prefix}_init sets the seed $seed. */
int ${prefix}_seed(void *memory, uint64_t seed);
