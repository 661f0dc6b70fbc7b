/* $stamp. A new export replaces this file.
 *
 *     cc example.c *.o -lm -o example
 *     ./example                 checks the model against the test vector at the end of this file
 *     ./example IN OUT...       runs raw data from one file to others
 *
 * Raw data has no header: it is the elements, in each tensor's own type (usually float32).
$usage
 */
#define _POSIX_C_SOURCE 200809L

#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "$prefix.h"

typedef struct {
    const char *name;
    int is_float, has_time;
    size_t size, outer, frames, inner; /* An array [outer][frames][inner], of `size` bytes each. */
    char *data;
    size_t seen;                       /* The elements read or written so far. */
    double errors;                     /* Their summed distance from the test vector. */
    FILE *file;
    char *draft;                       /* What the file is called until it is complete. */
} Tensor;

/* Of `total` elements, an input repeats the stored ones, and an output has each `step`th stored. */
typedef struct {
    const uint64_t *bits;
    size_t stored, total, step;
    double largest_error, mean_error;
} Vector;

enum { INPUTS = $inputs, OUTPUTS = $outputs };
static Tensor tensors[] = {
$tensors
};
static Tensor *const inputs = tensors, *const outputs = tensors + INPUTS;
static void *memory;
static int is_test;
static FILE *source;

static const Vector *vector_of(const Tensor *tensor);

static void fail(const char *subject, const char *reason) {
    fprintf(stderr, "error: %s: %s\n", subject, reason);
    for (int i = 0; i < OUTPUTS; i++)
        if (outputs[i].draft) remove(outputs[i].draft);
    exit(1);
}

static void check(int status) {
    if (status != 0) fail("$prefix", ${prefix}_message(status));
}

static void *allocate(size_t bytes) {
    void *block = calloc(bytes + 1, 1);
    if (!block) fail("calloc", "There is not enough memory.");
    return block;
}

/* Where the data comes from and goes to: files, or the test vector. */

static double as_real(uint64_t bits, size_t size) {
    union { uint64_t bits; float single; double wide; } value = {bits};
    if (size > 2) return size == 4 ? value.single : value.wide;
    int exponent = bits >> 10 & 31, fraction = bits & 1023;
    double half = exponent ? ldexp(1024 + fraction, exponent - 25) : ldexp(fraction, -24);
    if (exponent == 31) half = fraction ? NAN : INFINITY;
    return bits >> 15 ? -half : half;
}

static double distance(const Tensor *y, uint64_t got, uint64_t wanted) {
    uint64_t mask = UINT64_MAX >> (64 - 8 * y->size);
    if (!y->is_float) return fmin((got - wanted) & mask, (wanted - got) & mask);
    double a = as_real(got, y->size), b = as_real(wanted, y->size);
    return a == b || (isnan(a) && isnan(b)) ? 0 : fabs(a - b);
}

static void compare(Tensor *y, size_t index, const char *element) {
    const Vector *vector = vector_of(y);
    if (index >= vector->total || index % vector->step) return;
    uint64_t got = 0;
    memcpy(&got, element, y->size);
    double error = distance(y, got, vector->bits[index / vector->step]);
    y->errors += error;
    if (error <= vector->largest_error && y->errors <= vector->mean_error * vector->stored) return;
    fprintf(stderr, "Element %zu is off by %g.\n", index, error);
    fail(y->name, "The output differs from the test vector.");
}

static void write_elements(Tensor *y, const char *from, size_t count) {
    for (size_t i = 0; is_test && i < count; i++) compare(y, y->seen + i, from + i * y->size);
    if (y->file && fwrite(from, y->size, count, y->file) < count) fail("OUT", strerror(errno));
    y->seen += count;
}

static void read_elements(Tensor *x, char *to, size_t count) {
    const Vector *vector = vector_of(x);
    for (size_t i = 0; is_test && i < count; i++)
        memcpy(to + i * x->size, &vector->bits[(x->seen + i) % vector->stored], x->size);
    if (!is_test && fread(to, x->size, count, source) < count) {
        if (ferror(source)) fail("IN", strerror(errno));
        fprintf(stderr, "IN ends early. Each %s of this input takes %zu bytes.\n",
                x->has_time ? "frame" : "value", x->outer * x->inner * x->size);
        fail(x->name, "The data is cut off, or has another shape or type.");
    }
    x->seen += count;
}

static int has_more_input(size_t rounds) {
    if (is_test) return rounds < $rounds;
    int next = getc(source);
    if (ferror(source)) fail("IN", strerror(errno));
    return ungetc(next, source) != EOF;
}

static char *row_of(const Tensor *tensor, size_t row, size_t frame) {
    return tensor->data + (row * tensor->frames + frame) * tensor->inner * tensor->size;
}

static void read_frame(Tensor *x, size_t frame) {
    for (size_t row = 0; row < x->outer; row++) read_elements(x, row_of(x, row, frame), x->inner);
}

static void write_frame(Tensor *y, size_t frame) {
    for (size_t row = 0; row < y->outer; row++) write_elements(y, row_of(y, row, frame), y->inner);
}

/* The use of the model. */

$process
/* A plain file appears only when it is complete. A pipe, device or link is written directly. */
static void open_output(Tensor *y, const char *path) {
    struct stat in, out;
    if (!fstat(fileno(source), &in) && !stat(path, &out) && S_ISREG(in.st_mode) &&
        in.st_dev == out.st_dev && in.st_ino == out.st_ino)
        fail(path, "It is both IN and OUT. Write to another file.");
    if (lstat(path, &out) || S_ISREG(out.st_mode)) {
        size_t room = strlen(path) + 48;
        y->draft = allocate(room);
        snprintf(y->draft, room, "%s.%ld.%d.part", path, (long)getpid(), (int)(y - outputs));
    }
    if (!(y->file = fopen(y->draft ? y->draft : path, "wb"))) fail(path, strerror(errno));
}

static void run_files(const char *in, char **outs, int files) {
    if (!(source = fopen(in, "rb"))) fail(in, strerror(errno));
    for (int i = 0; i < files; i++) open_output(&outputs[i], outs[i]);
    for (int i = files; i < OUTPUTS; i++) {
        if (outputs[i].has_time) fprintf(stderr, "note: no file for %s\n", outputs[i].name);
        else outputs[i].file = outputs[files - 1].file;
    }
    process();
    for (int i = 0; i < files; i++)
        if (fclose(outputs[i].file)) fail(outs[i], strerror(errno));
    for (int i = 0; i < files; i++)
        if (outputs[i].draft && rename(outputs[i].draft, outs[i])) fail(outs[i], strerror(errno));
}

static void run_test(void) {
    is_test = 1;
    process();
    for (int i = 0; i < OUTPUTS; i++)
        if (outputs[i].seen != vector_of(&outputs[i])->total)
            fail(outputs[i].name, "The output's length differs from the test vector's.");
    puts("ok: $prefix matches its test vector");
}

int main(int argc, char **argv) {
    if (argc == 2 || argc > 2 + OUTPUTS) {
        fprintf(stderr, "usage: %s [IN OUT...], with at most %d OUT\n", argv[0], OUTPUTS);
        return 2;
    }
    memory = allocate(${PREFIX}_MEMORY_BYTES);
    check(${prefix}_init(memory, ${PREFIX}_MEMORY_BYTES));
    for (Tensor *each = tensors; each < tensors + INPUTS + OUTPUTS; each++)
        each->data = allocate(each->outer * each->frames * each->inner * each->size);
    if (argc > 1) run_files(argv[1], argv + 2, argc - 2);
    else run_test();
    return 0;
}

/* The test vector, as bit patterns: made-up inputs, and what loopwise gave for them in Python. */

$arrays

static const Vector *vector_of(const Tensor *tensor) {
    static const Vector vectors[] = {
$vectors
    };
    return &vectors[tensor - tensors];
}
