/* The contract between Backplane and a backend.
 *
 * A plugin is a shared object that exports one function, backplane_plugin_reg, and links to
 * nothing of Backplane's.
 *
 * Versions. From the first release on, a plugin built with this header keeps working in every
 * later host of the same major version:
 *   - Structs only grow, at their end. Each opens with its size, or comes in a bp_array with its
 *     stride; read a field only if the size covers it. Enumerators keep their values.
 *   - A field that is added can be ignored. A change of meaning takes a new operation, enumerator
 *     or node flag, which an older plugin declines in `supports`.
 *   - Optional abilities are extensions, asked for by a name that ends in their revision.
 *   - No exception, C++ type or allocation crosses: whoever makes a thing frees it.
 *
 * Threads. Calls on one session, and on what belongs to it, never overlap, but may come from
 * different threads. All other calls, in both directions, may be made from any thread at any time.
 */
#ifndef BACKPLANE_PLUGIN_H
#define BACKPLANE_PLUGIN_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "backplane/graph.h"

#ifdef __cplusplus
extern "C" {
#endif

#define BP_ABI_MAJOR 1
#define BP_ABI_MINOR 1

/* ---- Errors ------------------------------------------------------------------------------- */

typedef int32_t bp_status;
enum {
    BP_OK = 0,
    BP_FAILED = 1,        /* after a failed submit or wait, the host only tears the session down */
    BP_UNSUPPORTED = 2,   /* the host may try another device */
    BP_OUT_OF_MEMORY = 3, /* likewise */
};

/* A call that does not return BP_OK leaves a sentence for the user here, ended by a NUL. */
typedef struct bp_error {
    char message[512];
} bp_error;

/* ---- What the host offers ----------------------------------------------------------------- */

enum {
    BP_LOG_WARNING = 0,
    BP_LOG_INFO = 1,
    BP_LOG_DEBUG = 2,
};

/* Kinds of device. They are bits, so that a set of them is a mask. */
enum {
    BP_KIND_CPU = 1 << 0,
    BP_KIND_GPU = 1 << 1,
    BP_KIND_INTEGRATED = 1 << 2,
    BP_KIND_SOFTWARE = 1 << 3, /* a GPU interface emulated on the CPU */
    BP_KIND_ACCELERATOR = 1 << 4,
    BP_KIND_REMOTE = 1 << 5,
};

/* Each plugin gets its own, which stays valid until the plugin has shut down. */
typedef struct bp_host bp_host;
struct bp_host {
    uint32_t struct_size;
    uint16_t abi_major;
    uint16_t abi_minor;

    /* A plugin that has none of these kinds returns before it opens any driver. */
    uint32_t wanted_kinds;

    void *context; /* the host's own */

    void (*log)(const bp_host *host, uint32_t level, const char *message);

    /* The value of a setting such as "cuda.driver", or NULL if it has none. Booleans read "true"
     * or "false". The text lives as long as `host`. */
    const char *(*setting)(const bp_host *host, const char *key);

    /* Says why the plugin returns NULL or has no devices, and what the user can do about it
     * (`hint` may be NULL). Both are copied. */
    void (*explain)(const bp_host *host, const char *reason, const char *hint);

    /* NULL if the host lacks that extension. */
    const void *(*extension)(const bp_host *host, const char *name);
};

/* Where a weight's bytes come from. A plugin copies the struct; what it points to stays valid
 * until the weight is destroyed. So a plugin may wait until `compile` shows how a weight is used,
 * and then repack it, merge it with others, upload it, or leave it where it is. */
typedef struct bp_weight_source bp_weight_source;
struct bp_weight_source {
    uint32_t struct_size;
    const char *name; /* for messages */
    void *context;    /* the host's own */

    /* Copies whole rows. Nothing that it reads stays resident, so use it for what you repack or
     * upload. Runs of about 1 MiB are fastest. */
    bp_status (*read)(void *context, uint64_t offset, uint64_t size, void *destination,
                      bp_error *error);

    /* All the bytes, at any alignment, or NULL. Pages become resident when touched. */
    const void *mapping;
};

/* ---- What a plugin offers ----------------------------------------------------------------- */

/* The plugin's own objects. The host never looks inside. */
typedef struct bp_session bp_session;
typedef struct bp_weight bp_weight;
typedef struct bp_cache bp_cache;
typedef struct bp_program bp_program;

typedef struct bp_property {
    const char *key;
    const char *value;
} bp_property;

/* Valid, with all that it points to, until the plugin has shut down. */
typedef struct bp_device {
    uint32_t struct_size;
    uint32_t kind; /* one BP_KIND_* */

    /* The host numbers the devices of a family to make their ids: "cuda" gives cuda0, cuda1, ... */
    const char *family;
    const char *description;
    const char *driver_version; /* may be NULL */

    /* Devices with the same UUID or PCI address are one piece of hardware, and so are all of kind
     * CPU. The one of highest rank stands for it. Two devices of one driver are the same only if
     * both agree, since some drivers give all cards of a model one UUID. */
    uint8_t uuid[16];        /* all zero if unknown */
    const char *pci_address; /* "0000:3b:00.0", or NULL */
    int32_t rank;            /* about 100 for a portable route, 200 for the maker's own */

    uint64_t memory_total; /* in bytes; 0 if the device has no limit to report */
    uint64_t memory_free;  /* when the plugin was registered; memory.h asks again */

    bp_array properties; /* bp_property, for people to read */

    void *context; /* the plugin's own */

    /* Since 1.1. The most tokens that one step may have, or 0 for no limit. */
    uint32_t max_step_tokens;

    /* Since 1.1. In steps of up to this many tokens, a row's result does not depend on the other
     * rows, bit for bit. 0 makes no such claim. */
    uint32_t invariant_tokens;
} bp_device;

typedef struct bp_session_options {
    uint32_t struct_size;
    uint32_t thread_count; /* host threads that the session may keep busy; 0 leaves it to choose */
} bp_session_options;

/* In bytes. The host sets struct_size and zeroes the rest. */
typedef struct bp_memory_estimate {
    uint32_t struct_size;
    uint64_t device;       /* weights, caches and scratch, out of bp_device.memory_free */
    uint64_t host;         /* what is needed besides in the host's memory */
    uint64_t host_loading; /* and on top of that for a moment while loading */
} bp_memory_estimate;

/* The host destroys programs before their weights and caches, and all of those before their
 * session. A function marked optional may be NULL. */
typedef struct bp_plugin {
    uint32_t struct_size;
    uint16_t abi_major; /* these three fields stay where they are in every version */
    uint16_t abi_minor;

    const char *name;    /* "cpu-avx2"; the file's name means nothing */
    const char *version; /* the plugin's own; may be NULL */

    uint32_t device_count;
    const bp_device *const *devices;

    /* Whether the device can compute this node. Say no to any operation, flag, enumerator or type
     * that you do not know. */
    bool (*supports)(const bp_device *device, const bp_graph *graph, const bp_node *node);

    /* Optional. What one session would take for these graphs, which share their tables: a weight
     * or cache that several of them name counts once. Loads nothing. */
    bp_status (*estimate)(const bp_device *device, const bp_graph *const *graphs,
                          uint32_t graph_count, bp_memory_estimate *estimate, bp_error *error);

    /* A session owns the threads, streams and scratch memory that its programs share. A device
     * can have several. */
    bp_status (*open_session)(const bp_device *device, const bp_session_options *options,
                              bp_session **session, bp_error *error);
    void (*close_session)(bp_session *session);

    bp_status (*create_weight)(bp_session *session, const bp_weight_info *info,
                               const bp_weight_source *source, bp_weight **weight, bp_error *error);
    void (*destroy_weight)(bp_weight *weight);

    /* Optional, for a plugin that supports no node with a cache. A copy takes effect after the
     * steps submitted before it. */
    bp_status (*create_cache)(bp_session *session, const bp_cache_info *info, bp_cache **cache,
                              bp_error *error);
    void (*destroy_cache)(bp_cache *cache);
    bp_status (*copy_page)(bp_cache *cache, uint32_t from, uint32_t to, bp_error *error);

    /* `weights` and `caches` run parallel to the graph's tables; entries that no node names may be
     * NULL. The graph and both arrays are borrowed until the call returns. A plugin may still
     * answer BP_UNSUPPORTED here. */
    bp_status (*compile)(bp_session *session, const bp_graph *graph, bp_weight *const *weights,
                         bp_cache *const *caches, bp_program **program, bp_error *error);
    void (*destroy_program)(bp_program *program); /* first lets steps in flight end */

    /* Queues a step, or computes it at once. The steps of a session run in order. A program has
     * at most two that have not been waited for. */
    bp_status (*submit)(bp_program *program, const bp_step *step, bp_error *error);

    /* Returns once the program's oldest step has delivered its outputs. Optional, for a plugin
     * whose submit does all the work. */
    bp_status (*wait)(bp_program *program, bp_error *error);

    /* Optional. NULL if the plugin lacks that extension. */
    const void *(*extension)(const char *name);

    /* Optional. The last call, after every session has closed. Release drivers here, never in a
     * static destructor. The plugin may be registered again afterwards. */
    void (*shutdown)(void);

    /* Since 1.1, and optional for a plugin that declines BP_OP_SAMPLE. In a graph with that node,
     * `submit` stops before it. This call queues or computes the rest of the step, and `rows` has a
     * bp_sampling for each selected row, borrowed with all that it points to until the call
     * returns.
     *
     * It follows each such submit once, also if no row is selected. The only call on the session
     * that may come between the two is the `wait` for an earlier step. So the host can learn the
     * last token, and work out penalties and masks from it, while the device computes the logits.
     */
    bp_status (*sample)(bp_program *program, const bp_array *rows, bp_error *error);
} bp_plugin;

/* ---- The entry point ---------------------------------------------------------------------- */

/* Must be safe on any machine: check for an instruction set or a driver before using it. Returns
 * NULL to be unloaded, or a plugin with zero or more devices. */
typedef const bp_plugin *bp_plugin_reg_fn(const bp_host *host);

#define BP_PLUGIN_ENTRY_SYMBOL "backplane_plugin_reg"

#ifdef __cplusplus
}
#define BP_EXTERN_C extern "C"
#else
#define BP_EXTERN_C
#endif

#ifdef _WIN32
#define BP_EXPORT __declspec(dllexport)
#else
#define BP_EXPORT __attribute__((visibility("default")))
#endif

/* A build that links plugins in statically gives each its own entry name. */
#ifndef BP_PLUGIN_ENTRY_NAME
#define BP_PLUGIN_ENTRY_NAME backplane_plugin_reg
#endif

/* Opens the definition of the entry point: BP_PLUGIN_ENTRY(host) { ... } */
#define BP_PLUGIN_ENTRY(host)                                                                      \
    BP_EXTERN_C BP_EXPORT bp_plugin_reg_fn BP_PLUGIN_ENTRY_NAME;                                   \
    BP_EXTERN_C const bp_plugin *BP_PLUGIN_ENTRY_NAME(const bp_host *host)

#endif
