/* Streams audio through an exported model, as a plug-in would: the host picks the block sizes.
 *
 *     loopwise export gate.onnxtxt --time audio:2 --out build
 *     cc callback.c build/gate.o -Ibuild -o callback
 *     ./callback < in.f32 > out.f32
 *
 * The files hold raw mono float32. The output is the model's offline result, after
 * GATE_LOOKAHEAD samples of silence: the latency that a plug-in reports to its host.
 */
#include <stdio.h>
#include <string.h>

#include "gate.h"

#if GATE_GRAIN != 1 || !GATE_IN_PLACE
#error "A model that collects frames needs a queue for its output."
#endif

/* The audio callback. It works in place, and never allocates, locks or waits. */
static int callback(void *model, float *samples, size_t count) {
    size_t given;
    int status = gate_process(model, count, samples, samples, &given);
    if (status == 0 && given < count) { /* The model has not yet seen its lookahead. */
        memmove(samples + count - given, samples, given * sizeof(float));
        memset(samples, 0, (count - given) * sizeof(float));
    }
    return status;
}

/* When the input ends, the samples that are still under way come out. */
static int finish(void *model, FILE *speaker) {
    int status = gate_end(model, 0, NULL);
    while (status == 0 && gate_pending(model)) {
        float rest[GATE_OUT_GATED_COUNT];
        gate_range valid;
        if ((status = gate_drain(model, rest, &valid)) != 0) break;
        memset(rest, 0, valid.first * sizeof(float));
        fwrite(rest, sizeof(float), valid.first + valid.count, speaker);
    }
    return status;
}

int main(void) {
    static unsigned char model[GATE_MEMORY_BYTES];
    static const size_t sizes[] = {128, 441, 1, 480}; /* Stands in for a host's varying blocks. */
    float block[512];
    size_t count;

    /* Before the audio starts. This fails on a processor that cannot run the code. */
    int status = gate_init(model, sizeof model);
    for (size_t turn = 0; status == 0; turn++) {
        if (!(count = fread(block, sizeof(float), sizes[turn % 4], stdin))) break;
        status = callback(model, block, count);
        fwrite(block, sizeof(float), count, stdout);
    }
    if (status == 0) status = finish(model, stdout);
    if (status != 0) fprintf(stderr, "error: %s\n", gate_message(status));
    return status != 0;
}
