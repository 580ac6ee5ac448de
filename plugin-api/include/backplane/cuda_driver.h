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
 */
#ifndef BACKPLANE_CUDA_DRIVER_H
#define BACKPLANE_CUDA_DRIVER_H

#include <dlfcn.h>
#include <glob.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "backplane/plugin.h"

#define BP_CUDA_LIBRARY "libcuda.so.1"

/* Those of WSL2, of containers, and of the distributions. */
#define BP_CUDA_SEARCH_PATH                                                                        \
    "/usr/lib/wsl/lib:/usr/local/nvidia/lib64:/usr/lib/x86_64-linux-gnu:"                          \
    "/usr/lib/aarch64-linux-gnu:/usr/lib64"
#define BP_CUDA_COMPAT_PATH "/usr/local/cuda*/compat"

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

/* After dlopen has failed with `problem`. A file that the loader found and refused is named by its
 * path there, and a missing dependency by its own name. */
static inline bool bp_cuda_is_absent(const char *name, const char *problem) {
    struct stat status;
    return strchr(name, '/') ? stat(name, &status) != 0
                             : strstr(problem, name) && !strchr(problem, '/');
}

static inline const char *bp_cuda_library_path(void *library, const char *name) {
#ifdef _GNU_SOURCE
    Dl_info found;
    if (dladdr(dlsym(library, "cuInit"), &found)) {
        return found.dli_fname;
    }
#endif
    (void)library;
    return name;
}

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

static inline void bp_cuda_start(bp_cuda_search *search, void *library, bp_cuda_attempt *attempt) {
    void *symbols[2] = {dlsym(library, "cuInit"), dlsym(library, "cuDriverGetVersion")};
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

/* A driver asks the loader for its PTX compiler by name. One that is off the library path would
 * get the system's, which is of another release, unless its own is loaded already. */
static inline void bp_cuda_load_compiler_beside(const char *driver) {
    const char *slash = strrchr(driver, '/');
    char path[BP_CUDA_PATH_SIZE];
    if (slash && snprintf(path, sizeof path, "%.*s/libnvidia-ptxjitcompiler.so.1",
                          (int)(slash - driver), driver) < BP_CUDA_PATH_SIZE) {
        (void)dlopen(path, RTLD_LAZY | RTLD_LOCAL);
    }
}

/* One candidate. Returns its handle if it has started. */
static inline void *bp_cuda_try_file(bp_cuda_search *search, const char *name, int source) {
    bp_cuda_attempt attempt = {BP_CUDA_UNLOADABLE, source, name, NULL, 0, 0};

    /* Even a driver that fails may have started threads, so none is ever unloaded. */
    void *library = dlopen(name, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
    if (!library) {
        attempt.problem = dlerror();
        if (bp_cuda_is_absent(name, attempt.problem)) {
            attempt.outcome = BP_CUDA_ABSENT;
        }
    } else if (bp_cuda_is_first_try(search, library)) {
        attempt.path = bp_cuda_library_path(library, name);
        bp_cuda_start(search, library, &attempt);
    } else {
        return NULL;
    }
    if (search->report) {
        search->report(search->context, &attempt);
    }
    if (attempt.outcome != BP_CUDA_READY) {
        return NULL;
    }
    bp_cuda_load_compiler_beside(name);
    return library;
}

/* Of the directories that one pattern matches, the last goes first: cuda-13.0 before cuda-12.8. */
static inline void *bp_cuda_try_directories(bp_cuda_search *search, const char *key,
                                            const char *otherwise, int source) {
    const char *directories = search->host->setting(search->host, key);
    void *library = NULL;
    for (const char *rest = directories ? directories : otherwise; !library && *rest;) {
        const size_t length = strcspn(rest, ":");
        char pattern[BP_CUDA_PATH_SIZE];
        (void)snprintf(pattern, sizeof pattern, "%.*s/" BP_CUDA_LIBRARY, (int)length, rest);
        glob_t matches;
        if (length > 0 && glob(pattern, GLOB_NOCHECK, NULL, &matches) == 0) {
            for (size_t i = matches.gl_pathc; !library && i > 0; --i) {
                library = bp_cuda_try_file(search, matches.gl_pathv[i - 1], source);
            }
            globfree(&matches);
        }
        rest += rest[length] ? length + 1 : length;
    }
    return library;
}

static inline void *bp_cuda_try_named(bp_cuda_search *search, const char *name) {
    struct stat status;
    const bool is_directory = stat(name, &status) == 0 && S_ISDIR(status.st_mode);
    char path[BP_CUDA_PATH_SIZE];
    (void)snprintf(path, sizeof path, "%s%s", name, is_directory ? "/" BP_CUDA_LIBRARY : "");
    return bp_cuda_try_file(search, path, BP_CUDA_NAMED);
}

/* Containers put a forward-compatibility package first on the library path, where it hides the
 * system's driver. Fills in its path if so. A library that will not be tried next is unloaded, or
 * it would answer to the name from now on. */
static inline void bp_cuda_find_hiding_compat(bool wants_system, char path[BP_CUDA_PATH_SIZE]) {
    void *library = dlopen(BP_CUDA_LIBRARY, RTLD_NOW | RTLD_LOCAL);
    const char *found = library ? bp_cuda_library_path(library, "") : "";
    const bool is_compat = strstr(found, "/compat/") != NULL;
    (void)snprintf(path, BP_CUDA_PATH_SIZE, "%s", is_compat ? found : "");
    if (library && (is_compat || !wants_system)) {
        (void)dlclose(library);
    }
}

/* ---- What plugins call -------------------------------------------------------------------- */

/* Returns the handle, for dlsym, of the first candidate that supports CUDA `needed_version` (such
 * as 12000) and whose cuInit succeeds, or NULL. `report`, which may be NULL, hears of each that is
 * tried: of none, if cuda.driver has a value that means nothing. */
static inline void *bp_cuda_open_driver(const bp_host *host, int needed_version,
                                        bp_cuda_report_fn *report, void *context) {
    bp_cuda_search search = {host, needed_version, report, context, false, 0, {NULL}};
    const char *chosen = host->setting(host, "cuda.driver");
    const bool is_auto = !chosen || !*chosen || strcmp(chosen, "auto") == 0;
    const bool wants_system = is_auto || strcmp(chosen, "system") == 0;
    const bool wants_compat = is_auto || strcmp(chosen, "compat") == 0;
    if (!wants_system && !wants_compat) {
        return strchr(chosen, '/') ? bp_cuda_try_named(&search, chosen) : NULL;
    }

    char hiding_compat[BP_CUDA_PATH_SIZE];
    bp_cuda_find_hiding_compat(wants_system, hiding_compat);
    void *library = NULL;
    if (wants_system && !*hiding_compat) {
        library = bp_cuda_try_file(&search, BP_CUDA_LIBRARY, BP_CUDA_SYSTEM);
    }
    if (wants_system && !library) {
        library = bp_cuda_try_directories(&search, "cuda.search_path", BP_CUDA_SEARCH_PATH,
                                          BP_CUDA_SYSTEM);
    }
    if (wants_compat && !library && *hiding_compat) {
        library = bp_cuda_try_file(&search, hiding_compat, BP_CUDA_COMPAT);
    }
    /* Such a package cures nothing but age, and images carry one to machines without a card. */
    if (wants_compat && !library && (!is_auto || search.has_met_old_driver)) {
        library = bp_cuda_try_directories(&search, "cuda.compat_path", BP_CUDA_COMPAT_PATH,
                                          BP_CUDA_COMPAT);
    }
    return library;
}

#endif
