/* The part of cuda_driver.h that looks for libcuda.so.1. */
#include <dlfcn.h>
#include <glob.h>
#include <stdio.h>
#include <sys/stat.h>

#define BP_CUDA_HAS_COMPAT 1
#define BP_CUDA_LIBRARY "libcuda.so.1"

/* Those of WSL2, of containers, and of the distributions. */
#define BP_CUDA_SEARCH_PATH                                                                        \
    "/usr/lib/wsl/lib:/usr/local/nvidia/lib64:/usr/lib/x86_64-linux-gnu:"                          \
    "/usr/lib/aarch64-linux-gnu:/usr/lib64"
#define BP_CUDA_COMPAT_PATH "/usr/local/cuda*/compat"

static inline void *bp_cuda_symbol(void *library, const char *name) {
    return dlsym(library, name);
}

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

static inline void *bp_cuda_find(bp_cuda_search *search, const char *chosen) {
    const bool is_auto = strcmp(chosen, "auto") == 0;
    const bool wants_system = is_auto || strcmp(chosen, "system") == 0;
    const bool wants_compat = is_auto || strcmp(chosen, "compat") == 0;
    if (!wants_system && !wants_compat) {
        return strchr(chosen, '/') ? bp_cuda_try_named(search, chosen) : NULL;
    }

    char hiding_compat[BP_CUDA_PATH_SIZE];
    bp_cuda_find_hiding_compat(wants_system, hiding_compat);
    void *library = NULL;
    if (wants_system && !*hiding_compat) {
        library = bp_cuda_try_file(search, BP_CUDA_LIBRARY, BP_CUDA_SYSTEM);
    }
    if (wants_system && !library) {
        library = bp_cuda_try_directories(search, "cuda.search_path", BP_CUDA_SEARCH_PATH,
                                          BP_CUDA_SYSTEM);
    }
    if (wants_compat && !library && *hiding_compat) {
        library = bp_cuda_try_file(search, hiding_compat, BP_CUDA_COMPAT);
    }
    /* Such a package cures nothing but age, and images carry one to machines without a card. */
    if (wants_compat && !library && (!is_auto || search->has_met_old_driver)) {
        library = bp_cuda_try_directories(search, "cuda.compat_path", BP_CUDA_COMPAT_PATH,
                                          BP_CUDA_COMPAT);
    }
    return library;
}
