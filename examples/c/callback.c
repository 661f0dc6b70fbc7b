/* Streams audio through an exported model, as a plug-in would: the host picks the block sizes.
 *
 *     loopwise export gate.onnxtxt --chunk 64 --out build
 *     cc callback.c build/gate.o -Ibuild -lm -o callback
 *     ./callback < in.f32 > out.f32
 *
 * The files hold raw mono float32. The output is the model's offline result, after
 * GATE_CHUNK + GATE_LOOKAHEAD samples of silence: the latency that a plug-in reports to its host.
 */
#include <stdio.h>
#include <string.h>

#include "gate.h"

typedef struct {
    unsigned char model[GATE_MEMORY_BYTES];
    float in[GATE_IN_AUDIO_COUNT];   /* The chunk that is being collected, */
    float out[GATE_OUT_GATED_COUNT]; /* and the result of the one before, which is being played. */
    size_t position;                 /* In both. */
} Effect;

/* The audio callback. It works in place, and never allocates, locks or waits. */
static int process(Effect *effect, float *samples, size_t count) {
    for (size_t i = 0; i < count; i++) {
        effect->in[effect->position] = samples[i];
        samples[i] = effect->out[effect->position];
        if (++effect->position == GATE_CHUNK) {
            gate_range valid;
            effect->position = 0;
            int status = gate_push(effect->model, effect->in, effect->out, &valid);
            if (status != 0) return status;
            /* Until the model has seen its lookahead, it has nothing to play. */
            memset(effect->out, 0, valid.first * sizeof(float));
        }
    }
    return 0;
}

/* When the input ends, the samples that are still under way come out. */
static int finish(Effect *effect, FILE *speaker) {
    fwrite(effect->out + effect->position, sizeof(float), GATE_CHUNK - effect->position, speaker);
    int status = gate_end(effect->model, effect->position, effect->in);
    while (status == 0 && gate_pending(effect->model)) {
        gate_range valid;
        status = gate_drain(effect->model, effect->out, &valid);
        if (status != 0) break;
        memset(effect->out, 0, valid.first * sizeof(float));
        fwrite(effect->out, sizeof(float), valid.first + valid.count, speaker);
    }
    return status;
}

int main(void) {
    static Effect effect;
    static const size_t sizes[] = {128, 441, 32, 480}; /* Stands in for a host's varying blocks. */
    float block[512];
    size_t count;

    /* Before the audio starts. This fails on a processor that cannot run the code. */
    int status = gate_init(effect.model, sizeof effect.model);
    for (size_t turn = 0; status == 0; turn++) {
        if (!(count = fread(block, sizeof(float), sizes[turn % 4], stdin))) break;
        status = process(&effect, block, count);
        fwrite(block, sizeof(float), count, stdout);
    }
    if (status == 0) status = finish(&effect, stdout);
    if (status != 0) fprintf(stderr, "error: %s\n", gate_message(status));
    return status != 0;
}
