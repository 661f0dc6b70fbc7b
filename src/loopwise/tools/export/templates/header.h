/* $stamp. A new export replaces this file.
 *
 * The interface of $prefix.o, which holds a model's code and weights, for $processor.
 * The code allocates nothing, takes no lock, starts no thread and has no variables of its own, so
 * it may be called from an audio callback.
 *
 * Each instance lives in a block of memory that you own, and belongs to one thread at a time.
 * Arrays are dense and row-major. They need only the alignment of their elements.
 */
#ifndef LOOPWISE_EXPORTED_${prefix}_H
#define LOOPWISE_EXPORTED_${prefix}_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The size of one instance. Any alignment will do, but do not move the block once it is set up. */
#define ${PREFIX}_MEMORY_BYTES ((size_t)$memory_bytes)

/* A status is 0 for success, one of these, or positive if the model refused the values of its
 * inputs, such as an index out of range. After a failure the outputs have no meaning. */
$errors

$tensors

/* Sets up an instance in `bytes` of memory, and checks that this processor can run the code.
 * Call it before the others. There is nothing to tear down. */
int ${prefix}_init(void *memory, size_t bytes);

/* What a status means, in UTF-8. The text is static, and the result is never null. */
const char *${prefix}_message(int status);

$calls
#ifdef __cplusplus
}
#endif

#endif
