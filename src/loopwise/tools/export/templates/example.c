/* $stamp. A new export replaces this file.
 *
 *     cc example.c *.o -o example
 *     ./example                 checks the model against the test vector at the end of this file
 *     ./example IN OUT...       runs raw data from one file to others
 *
 * Raw data has no header: it is the elements, in each tensor's own type (usually float32).
$usage
 *
 * With no operating system it only checks the model, unless WITH_FILES is defined.
 */
#define _POSIX_C_SOURCE 200809L
#define _CRT_SECURE_NO_WARNINGS

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#if defined(_WIN32)
#define WIN32_LEAN_AND_MEAN
#define WITH_FILES
#include <windows.h>
#elif defined(__unix__) || defined(__APPLE__)
#define WITH_POSIX
#define WITH_FILES
#include <sys/stat.h>
#include <unistd.h>
#endif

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
    const void *bits;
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
        if (outputs[i].draft) {
            if (outputs[i].file) fclose(outputs[i].file); /* Windows removes no open file. */
            remove(outputs[i].draft);
        }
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

static uint64_t bits_of(const void *elements, size_t index, size_t size) {
    uint64_t bits = 0;
    memcpy(&bits, (const char *)elements + index * size, size);
    return bits;
}

static double as_real(uint64_t bits, size_t size) {
    union { uint64_t bits; float single; double wide; } value = {bits};
    if (size > 2) return size == 4 ? value.single : value.wide;
    int is_finite = (bits & 0x7C00) != 0x7C00;
    value.bits = (bits & 0x8000) << 16 | (bits & 0x7FFF) << 13 | (is_finite ? 0 : 0x7F800000);
    return value.single * 0x1p112; /* The two types differ by that in the bias of the exponent. */
}

static double distance(const Tensor *y, uint64_t got, uint64_t wanted) {
    uint64_t mask = UINT64_MAX >> (64 - 8 * y->size);
    uint64_t above = (got - wanted) & mask, below = (wanted - got) & mask;
    if (!y->is_float) return (double)(above < below ? above : below);
    double a = as_real(got, y->size), b = as_real(wanted, y->size);
    return a == b || (a != a && b != b) ? 0 : a > b ? a - b : b - a;
}

static void compare(Tensor *y, size_t index, const char *element) {
    const Vector *vector = vector_of(y);
    if (index >= vector->total || index % vector->step) return;
    uint64_t wanted = bits_of(vector->bits, index / vector->step, y->size);
    double error = distance(y, bits_of(element, 0, y->size), wanted);
    y->errors += error;
    if (error <= vector->largest_error && y->errors <= vector->mean_error * vector->stored) return;
    fprintf(stderr, "Element %lu is off by %g.\n", (unsigned long)index, error);
    fail(y->name, "The output differs from the test vector.");
}

static void write_elements(Tensor *y, const char *from, size_t count) {
    for (size_t i = 0; is_test && i < count; i++) compare(y, y->seen + i, from + i * y->size);
    if (y->file && fwrite(from, y->size, count, y->file) < count) fail("OUT", strerror(errno));
    y->seen += count;
}

static void read_elements(Tensor *x, char *to, size_t count) {
    const Vector *vector = vector_of(x);
    for (size_t i = 0; is_test && i < count; i++) {
        uint64_t bits = bits_of(vector->bits, (x->seen + i) % vector->stored, x->size);
        memcpy(to + i * x->size, &bits, x->size);
    }
    if (!is_test && fread(to, x->size, count, source) < count) {
        if (ferror(source)) fail("IN", strerror(errno));
        fprintf(stderr, "IN ends early. Each %s of this input takes %lu bytes.\n",
                x->has_time ? "frame" : "value", (unsigned long)(x->outer * x->inner * x->size));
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
/* What differs between systems. */

#if defined(WITH_POSIX)
static int is_same(const char *path, const char *other) {
    struct stat a, b;
    return !stat(path, &a) && !stat(other, &b) && S_ISREG(a.st_mode) && a.st_dev == b.st_dev &&
           a.st_ino == b.st_ino;
}
static int is_plain(const char *path) {
    struct stat out;
    return lstat(path, &out) || S_ISREG(out.st_mode);
}
static long own_number(void) { return (long)getpid(); }
static int replace(const char *draft, const char *path) { return !rename(draft, path); }
#elif defined(_WIN32)
/* Under another name, Windows itself refuses to replace a file that is open. */
static int is_same(const char *path, const char *other) { return !strcmp(path, other); }
static int is_plain(const char *path) {
    char whole[MAX_PATH]; /* That of a pipe, or of a device such as NUL, starts with \\.\ */
    DWORD length = GetFullPathNameA(path, MAX_PATH, whole, NULL);
    return !length || length >= MAX_PATH || strncmp(whole, "\\\\.\\", 4);
}
static long own_number(void) { return (long)GetCurrentProcessId(); }
static int replace(const char *draft, const char *path) {
    errno = EACCES;
    return MoveFileExA(draft, path, MOVEFILE_REPLACE_EXISTING);
}
#else
static int is_same(const char *path, const char *other) { return !strcmp(path, other); }
static int is_plain(const char *path) { (void)path; return 0; }
static long own_number(void) { return 0; }
static int replace(const char *draft, const char *path) { return draft == path; }
#endif

/* A plain file appears only when it is complete. A pipe, device or link is written directly. */
static void open_output(Tensor *y, const char *path, const char *in) {
    if (is_same(path, in)) fail(path, "It is both IN and OUT. Write to another file.");
    if (is_plain(path)) {
        size_t room = strlen(path) + 48;
        y->draft = allocate(room);
        snprintf(y->draft, room, "%s.%ld.%d.part", path, own_number(), (int)(y - outputs));
    }
    if (!(y->file = fopen(y->draft ? y->draft : path, "wb"))) fail(path, strerror(errno));
}

static void run_files(const char *in, char **outs, int files) {
    if (!(source = fopen(in, "rb"))) fail(in, strerror(errno));
    for (int i = 0; i < files; i++) open_output(&outputs[i], outs[i], in);
    for (int i = files; i < OUTPUTS; i++) {
        if (outputs[i].has_time) fprintf(stderr, "note: no file for %s\n", outputs[i].name);
        else outputs[i].file = outputs[files - 1].file;
    }
    process();
    for (int i = 0; i < files; i++) {
        FILE *file = outputs[i].file;
        outputs[i].file = NULL;
        if (fclose(file)) fail(outs[i], strerror(errno));
    }
    for (int i = 0; i < files; i++)
        if (outputs[i].draft && !replace(outputs[i].draft, outs[i])) fail(outs[i], strerror(errno));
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
#ifndef WITH_FILES
    argc = 1; /* Start-up code for a board seldom passes any. */
#endif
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
