/* The model is a stream. Joined along time, its valid frames equal the result on the whole input:
 *
 *     ${prefix}_init                               once
 *     ${prefix}_process or ${prefix}_push          for each block of any size, or whole chunk
 *     ${prefix}_end                                with the frames that are left, if any
 *     while (${prefix}_pending) ${prefix}_drain
 *     ${prefix}_reset                              before the next input
 *
 * A call that fails leaves the stream as it was, unless the model refuses the data after it has
 * taken a part. Calls then give ${PREFIX}_ERROR_ORDER until a reset. Denormals are flushed to zero
 * during a call if no output can show it, and the caller's floating-point mode is restored.
 */

/* The input frames of one push, and by how many input frames the outputs trail them. */
#define ${PREFIX}_CHUNK $chunk
#define ${PREFIX}_LOOKAHEAD $lookahead

/* The input frames that `process` collects before it computes. */
#define ${PREFIX}_GRAIN $grain

/* 1 if `process` may be given the array of an input for an output. */
#define ${PREFIX}_IN_PLACE $in_place

/* Takes any number of frames, and gives those that they determine, with their count for each output.
 * Inputs are arrays [OUTER][frames][INNER], and outputs come as [OUTER][count][INNER]. An output
 * needs room for ROOM(frames) frames, and may overlap no other array, except as IN_PLACE allows. */
int ${prefix}_process(
    $process);

/* Frames `first` to `first + count - 1` of an output are valid; the others have no meaning.
 * All are valid, except while the stream starts and while it is drained. An output that has to
 * catch up at the start is longer: one push then gives the extra frames, and the others leave them. */
typedef struct ${prefix}_range {
    size_t first, count;
} ${prefix}_range;

/* Takes one chunk, and fills the outputs. An output may overwrite an input, but not another output.
 * An input without time may change from push to push. */
int ${prefix}_push(
    $push);

/* Ends the input with 0 to ${PREFIX}_CHUNK more frames. The arrays are laid out as for a push, but
 * only their first `frames` frames are read; with 0 frames, those that have time may be null.
 * The stream is exact for $lengths, counted in input frames.
 * Other lengths, apart from 0, give ${PREFIX}_ERROR_LENGTH. */
int ${prefix}_end(
    $end);

/* 1 if the input has ended and there are frames left to drain, or else 0. */
int ${prefix}_pending(const void *memory);

/* Gives the next frames after the end of the input. It takes about as long as a push. */
int ${prefix}_drain(
    $drain);

/* Forgets all input. It may be called at any time. */
int ${prefix}_reset(void *memory);
