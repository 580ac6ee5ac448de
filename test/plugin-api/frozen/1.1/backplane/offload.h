/* Two extensions for a model that is larger than a device. Since ABI 1.1. The rules for growth and
 * threads are in plugin.h.
 *
 * The CPU holds the weights that do not fit. A device streams them for long steps (streaming.h),
 * and keeps some experts in slots for short ones. The host decides all of that; the CPU's plugin
 * only lends its bytes, and the device's only copies them.
 */
#ifndef BACKPLANE_OFFLOAD_H
#define BACKPLANE_OFFLOAD_H

#include "backplane/streaming.h"

#ifdef __cplusplus
extern "C" {
#endif

#define BP_EXTENSION_LENDING "backplane.lending/1"
#define BP_EXTENSION_OFFLOAD "backplane.offload/1"

/* A weight as a plugin holds it in the host's memory. The host sets struct_size and zeroes the
 * rest. All that it points to stays valid and unchanged until that weight is destroyed. */
typedef struct bp_loan {
    uint32_t struct_size;
    const char *layout; /* names the arrangement of the bytes, and ends in its revision */
    const void *data;   /* the start of a page; its pages hold nothing else, and may be pinned */
    uint64_t size;
} bp_loan;

typedef struct bp_lending {
    uint32_t struct_size;

    /* Called after a program that names the weight was compiled. Returns false if the plugin has no
     * copy of its own. */
    bool (*lend)(const bp_weight *weight, bp_loan *loan);
} bp_lending;

typedef struct bp_slot_fill {
    bp_weight *slots; /* from create_slots */
    uint32_t slot;
    uint32_t expert;
} bp_slot_fill;

/* In a plugin with this extension, a device that can stream also takes BP_WEIGHT_STREAM on the
 * matrices of BP_OP_EXPERT_MATMUL and BP_OP_EXPERT_SUM. */
typedef struct bp_offload {
    uint32_t struct_size;

    /* Optional. Offers another plugin's copy of a streamed weight, before any other call names that
     * weight. Returns false if the plugin goes on reading the source, as it must for a layout that
     * it does not know. The host destroys the borrower before the lender. */
    bool (*borrow)(bp_weight *weight, const bp_loan *loan);

    /* Optional, together with fill_slots. `experts` is the streamed matrices of some experts or,
     * with a depth of 1, their biases. This makes a weight like it that is not streamed, and has
     * `count` matrices or rows of biases, which is at least 2. Such a slot holds nothing useful
     * until it is filled. The host destroys the result with destroy_weight, before `experts`. */
    bp_status (*create_slots)(bp_weight *experts, uint32_t count, bp_weight **slots,
                              bp_error *error);

    /* Starts the copies that `fills` lists, as bp_slot_fill. They may run beside steps, and the
     * host lets no step choose those slots until it has called this again, if only with an empty
     * list. Steps that are submitted after that call see the new experts. */
    bp_status (*fill_slots)(bp_session *session, const bp_array *fills, bp_error *error);
} bp_offload;

#ifdef __cplusplus
}
#endif

#endif
