/* For plugins that use CUDA: opens the driver library that the settings choose, so that all plugins
 * in a process use the same one. Needs no CUDA header, and is no part of the ABI. In C, define
 * _GNU_SOURCE, or a forward-compatibility library on the library path passes for the system's.
 *
 *   cuda.driver        `system`, `compat`, the path of one library or of its directory, or `auto`:
 *                      the system's, and a forward-compatibility package where that is too old
 *   cuda.search_path   where the system's library is, if the dynamic loader finds none that starts
 *   cuda.compat_path   where forward-compatibility packages are
 *
 * Both paths are directories, separated by colons, and may have wildcards. The unversioned
 * libcuda.so is never looked for: it is often the toolkit's stub.
 *
 * On Windows the driver is nvcuda.dll in the system's directory. There, semicolons separate the
 * directories of cuda.search_path, which has no wildcards, and no compat packages exist.
 */
#ifndef BACKPLANE_CUDA_DRIVER_H
#define BACKPLANE_CUDA_DRIVER_H

#include <string.h>

#include "backplane/plugin.h"

enum {
    BP_CUDA_READY = 0,
    BP_CUDA_ABSENT = 1,      /* there is no such file */
    BP_CUDA_UNLOADABLE = 2,  /* it cannot be loaded, or is no driver; `problem` says why */
    BP_CUDA_INIT_FAILED = 3, /* `result` is what cuInit returned */
    BP_CUDA_TOO_OLD = 4,     /* by its `version`; it has not been started */
};

/* What a candidate is taken for. */
enum {
    BP_CUDA_SYSTEM = 0,
    BP_CUDA_COMPAT = 1,
    BP_CUDA_NAMED = 2, /* cuda.driver is its path */
};

/* What became of one candidate. Its texts are valid during the report. */
typedef struct bp_cuda_attempt {
    int outcome;
    int source;
    const char *path; /* with _GNU_SOURCE, where the loader found it; otherwise as it was named */
    const char *problem;
    int result;
    int version; /* of the newest CUDA that it supports, as 1000 * major + 10 * minor; or 0 */
} bp_cuda_attempt;

typedef void bp_cuda_report_fn(void *context, const bp_cuda_attempt *attempt);

/* ---- The steps of bp_cuda_open_driver ----------------------------------------------------- */

enum { BP_CUDA_PATH_SIZE = 4096, BP_CUDA_MOST_CANDIDATES = 32 };

typedef struct bp_cuda_search {
    const bp_host *host;
    int needed_version;
    bp_cuda_report_fn *report;
    void *context;
    bool has_met_old_driver;
    int tried_count;
    void *tried[BP_CUDA_MOST_CANDIDATES];
} bp_cuda_search;

/* One file may have several names, and a driver that fails can take seconds to do so. */
static inline bool bp_cuda_is_first_try(bp_cuda_search *search, void *library) {
    for (int i = 0; i < search->tried_count; ++i) {
        if (search->tried[i] == library) {
            return false;
        }
    }
    if (search->tried_count < BP_CUDA_MOST_CANDIDATES) {
        search->tried[search->tried_count++] = library;
    }
    return true;
}

static inline void *bp_cuda_symbol(void *library, const char *name);

static inline void bp_cuda_start(bp_cuda_search *search, void *library, bp_cuda_attempt *attempt) {
    void *symbols[2] = {bp_cuda_symbol(library, "cuInit"),
                        bp_cuda_symbol(library, "cuDriverGetVersion")};
    int (*init)(unsigned flags) = NULL;
    int (*get_version)(int *version) = NULL;
    memcpy((void *)&init, (const void *)&symbols[0], sizeof init); /* ISO C has no such cast */
    memcpy((void *)&get_version, (const void *)&symbols[1], sizeof get_version);

    if (!init) {
        attempt->problem = "it has no function cuInit";
    } else if (get_version && get_version(&attempt->version) == 0 &&
               attempt->version < search->needed_version) {
        attempt->outcome = BP_CUDA_TOO_OLD;
        search->has_met_old_driver = true;
    } else {
        attempt->result = init(0);
        attempt->outcome = attempt->result == 0 ? BP_CUDA_READY : BP_CUDA_INIT_FAILED;
    }
}

/* Each defines BP_CUDA_LIBRARY, BP_CUDA_HAS_COMPAT, bp_cuda_symbol and bp_cuda_find. */
#ifdef _WIN32
#include "backplane/cuda_search/for_windows.h"
#else
#include "backplane/cuda_search/for_posix.h"
#endif

/* ---- What plugins call -------------------------------------------------------------------- */

/* Returns the handle, for bp_cuda_symbol, of the first candidate that supports CUDA
 * `needed_version` (such as 12000) and whose cuInit succeeds, or NULL. `report`, which may be NULL,
 * hears of each that is tried: of none, if cuda.driver has a value that means nothing. */
static inline void *bp_cuda_open_driver(const bp_host *host, int needed_version,
                                        bp_cuda_report_fn *report, void *context) {
    bp_cuda_search search = {host, needed_version, report, context, false, 0, {NULL}};
    const char *chosen = host->setting(host, "cuda.driver");
    return bp_cuda_find(&search, chosen && *chosen ? chosen : "auto");
}

#endif
