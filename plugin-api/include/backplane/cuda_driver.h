/* For plugins that use CUDA: opens the driver library that the settings choose, so that all plugins
 * in a process use the same one. Needs no CUDA header, and is no part of the ABI.
 *
 *   cuda.driver        `auto`, or the path of the one library to try
 *   cuda.search_path   where `auto` looks once the system's libcuda.so.1 has failed: directories,
 *                      separated by colons. By default, the one in which WSL2 supplies its driver
 *
 * The unversioned libcuda.so is never looked for: it is often the toolkit's stub.
 */
#ifndef BACKPLANE_CUDA_DRIVER_H
#define BACKPLANE_CUDA_DRIVER_H

#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#include "backplane/plugin.h"

#define BP_CUDA_LIBRARY "libcuda.so.1"
#define BP_CUDA_SEARCH_PATH "/usr/lib/wsl/lib"

enum {
    BP_CUDA_READY = 0,
    BP_CUDA_ABSENT = 1,      /* there is no such file */
    BP_CUDA_UNLOADABLE = 2,  /* it cannot be loaded, or is no driver; `problem` says why */
    BP_CUDA_INIT_FAILED = 3, /* `result` is what cuInit returned */
};

/* What became of one candidate. Its texts are valid during the report. */
typedef struct bp_cuda_attempt {
    int outcome;      /* BP_CUDA_* */
    const char *path; /* with _GNU_SOURCE, where the loader found it; otherwise as it was named */
    const char *problem;
    int result;
} bp_cuda_attempt;

typedef void bp_cuda_report_fn(void *context, const bp_cuda_attempt *attempt);

/* After dlopen has failed with `problem`. A file that the loader found and refused is named by its
 * path there, and a missing dependency by its own name. */
static inline bool bp_cuda_is_absent(const char *name, const char *problem) {
    if (!strchr(name, '/')) {
        return strstr(problem, name) && !strchr(problem, '/');
    }
    FILE *file = fopen(name, "rb");
    if (file) {
        (void)fclose(file);
    }
    return !file;
}

/* One candidate. Returns its handle if cuInit succeeds. */
static inline void *bp_cuda_try_driver(const char *name, bp_cuda_report_fn *report, void *context) {
    bp_cuda_attempt attempt = {BP_CUDA_UNLOADABLE, name, "it has no function cuInit", 0};

    /* Even a driver that fails may have started threads, so none is ever unloaded. */
    void *library = dlopen(name, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
    void *symbol = library ? dlsym(library, "cuInit") : NULL;
    if (!library) {
        attempt.problem = dlerror();
        if (bp_cuda_is_absent(name, attempt.problem)) {
            attempt.outcome = BP_CUDA_ABSENT;
        }
    } else if (symbol) {
#ifdef _GNU_SOURCE
        Dl_info found;
        if (dladdr(symbol, &found)) {
            attempt.path = found.dli_fname;
        }
#endif
        int (*init)(unsigned flags) = NULL;
        memcpy((void *)&init, (const void *)&symbol, sizeof init); /* ISO C has no such cast */
        attempt.result = init(0);
        attempt.outcome = attempt.result == 0 ? BP_CUDA_READY : BP_CUDA_INIT_FAILED;
        attempt.problem = NULL;
    }
    if (report) {
        report(context, &attempt);
    }
    return attempt.outcome == BP_CUDA_READY ? library : NULL;
}

/* Returns the handle, for dlsym, of the first candidate whose cuInit succeeds, or NULL. `report`,
 * which may be NULL, hears of each that is tried. */
static inline void *bp_cuda_open_driver(const bp_host *host, bp_cuda_report_fn *report,
                                        void *context) {
    const char *chosen = host->setting(host, "cuda.driver");
    if (chosen && *chosen && strcmp(chosen, "auto") != 0) {
        return bp_cuda_try_driver(chosen, report, context);
    }

    void *library = bp_cuda_try_driver(BP_CUDA_LIBRARY, report, context);
    const char *directories = host->setting(host, "cuda.search_path");
    for (const char *rest = directories ? directories : BP_CUDA_SEARCH_PATH; !library && *rest;) {
        const size_t length = strcspn(rest, ":");
        if (length > 0) {
            char path[4096];
            (void)snprintf(path, sizeof path, "%.*s/" BP_CUDA_LIBRARY, (int)length, rest);
            library = bp_cuda_try_driver(path, report, context);
        }
        rest += rest[length] ? length + 1 : length;
    }
    return library;
}

#endif
