/* An extension for devices that can multiply by weights which they do not hold.
 *
 * For a large batch, bringing a matrix over for one use costs less than the CPU's arithmetic. The
 * host then gives such a device the products of layers that did not fit it.
 */
#ifndef BACKPLANE_STREAMING_H
#define BACKPLANE_STREAMING_H

#include "backplane/plugin.h"

#define BP_EXTENSION_STREAMING "backplane.streaming/1"

/* In bp_weight_info.hints of a matrix that only BP_OP_MATMUL uses. A device that can stream keeps
 * no copy of it, reads it from its source in every step, and counts it so in `estimate`. */
enum {
    BP_WEIGHT_STREAM = 1 << 1,
};

typedef struct bp_streaming {
    uint32_t struct_size;
    bool (*can_stream)(const bp_device *device);
} bp_streaming;

#endif
