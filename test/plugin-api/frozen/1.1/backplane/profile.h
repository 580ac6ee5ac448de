/* The extension that tells where a step's time went. A plugin returns a bp_profiling from
 * bp_plugin.extension(BP_EXTENSION_PROFILE). The rules for growth and threads are in plugin.h.
 */
#ifndef BACKPLANE_PROFILE_H
#define BACKPLANE_PROFILE_H

#include "backplane/plugin.h"

#ifdef __cplusplus
extern "C" {
#endif

#define BP_EXTENSION_PROFILE "backplane.profile/1"

enum {
    BP_SPAN_COMPUTE = 0,
    BP_SPAN_TRANSFER = 1, /* between the host's memory and the device's */
};

/* One phase of a step. Those of one name are added up, so each layer should use the same names. */
typedef struct bp_span {
    const char *name; /* lives as long as the program */
    uint32_t kind;    /* BP_SPAN_* */

    /* In seconds. `start` counts from when the device began the step. */
    double start;
    double duration;

    /* What the work calls for, however it was done: weights and caches in their declared types,
     * values as f32, and two operations for a multiplication with its addition. */
    uint64_t bytes;
    uint64_t operations;
} bp_span;

typedef struct bp_profiling {
    uint32_t struct_size;

    /* Times all later steps of the program, which may slow them. None is in flight. Until this
     * call, a program spends nothing on timing. */
    bp_status (*start)(bp_program *program, bp_error *error);

    /* The bp_spans of the step that was last waited for, in order. They are valid until the
     * program's next submit or wait. */
    bp_array (*spans)(const bp_program *program);
} bp_profiling;

#ifdef __cplusplus
}
#endif

#endif
