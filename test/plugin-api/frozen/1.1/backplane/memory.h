/* An extension that tells how much of a device's memory is free now. Since ABI 1.1.
 *
 * The host asks before it places a model, because bp_device.memory_free is out of date once a model
 * or another program has taken memory or given it back. Without an answer, the host subtracts the
 * estimates of its own live models from bp_device.memory_free.
 */
#ifndef BACKPLANE_MEMORY_H
#define BACKPLANE_MEMORY_H

#include "backplane/plugin.h"

#define BP_EXTENSION_MEMORY "backplane.memory/1"

/* In bytes. The host sets struct_size and zeroes the rest. */
typedef struct bp_memory_status {
    uint32_t struct_size;
    uint64_t available; /* what bp_device.memory_free would be if the plugin registered now */

    /* What an integrated or software device allocates also counts against the host's memory, except
     * for this part of `available`, which the firmware has set aside for the device. */
    uint64_t dedicated;

    /* About what the driver has taken for this process before any session, or 0 if unknown. It
     * counts against a limit that the user sets on the memory that the process may take. */
    uint64_t overhead;
} bp_memory_status;

typedef struct bp_memory_query {
    uint32_t struct_size;

    /* Returns BP_UNSUPPORTED for a device whose driver cannot tell. [any thread, at any time] */
    bp_status (*query)(const bp_device *device, bp_memory_status *status, bp_error *error);
} bp_memory_query;

#endif
