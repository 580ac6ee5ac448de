/* The part of cuda_driver.h that looks for nvcuda.dll. It is only ever loaded by its full path. */
#ifndef NOMINMAX
#define NOMINMAX
#endif
#ifndef WIN32_LEAN_AND_MEAN
#define WIN32_LEAN_AND_MEAN
#endif
#include <stdio.h>
#include <windows.h>

#define BP_CUDA_HAS_COMPAT 0
#define BP_CUDA_LIBRARY "nvcuda.dll"

static inline void *bp_cuda_symbol(void *library, const char *name) {
    const FARPROC function = GetProcAddress((HMODULE)library, name);
    void *address = NULL;
    memcpy((void *)&address, (const void *)&function, sizeof address); /* ISO C has no such cast */
    return address;
}

static inline void bp_cuda_to_utf8(const wchar_t *wide, char text[BP_CUDA_PATH_SIZE]) {
    if (!WideCharToMultiByte(CP_UTF8, 0, wide, -1, text, BP_CUDA_PATH_SIZE, NULL, NULL)) {
        text[0] = '\0';
    }
}

static inline void bp_cuda_describe_error(DWORD code, char text[BP_CUDA_PATH_SIZE]) {
    wchar_t wide[BP_CUDA_PATH_SIZE / 4] = {0};
    DWORD length = FormatMessageW(FORMAT_MESSAGE_FROM_SYSTEM | FORMAT_MESSAGE_IGNORE_INSERTS |
                                      FORMAT_MESSAGE_MAX_WIDTH_MASK,
                                  NULL, code, 0, wide, BP_CUDA_PATH_SIZE / 4, NULL);
    while (length > 0 && wcschr(L". \r\n", wide[length - 1])) {
        wide[--length] = L'\0';
    }
    bp_cuda_to_utf8(wide, text);
    (void)snprintf(text + strlen(text), BP_CUDA_PATH_SIZE - strlen(text), " (Windows error %lu)",
                   code);
}

/* One candidate: the first `length` bytes of `name` are its path, or that of its directory. Returns
 * its handle if it has started. */
static inline void *bp_cuda_try_place(bp_cuda_search *search, const char *name, size_t length,
                                      int source) {
    enum { room = BP_CUDA_PATH_SIZE / 4 }; /* so that it fits in UTF-8 too */
    wchar_t given[room] = {0};
    wchar_t full[room + sizeof BP_CUDA_LIBRARY] = {0};
    (void)MultiByteToWideChar(CP_UTF8, 0, name, (int)length, given, room - 1);
    const DWORD full_length = GetFullPathNameW(given, room, full, NULL);
    const DWORD kind = GetFileAttributesW(full);
    if (kind != INVALID_FILE_ATTRIBUTES && (kind & FILE_ATTRIBUTE_DIRECTORY)) {
        wcscat(full, full[full_length - 1] == L'\\' ? L"" BP_CUDA_LIBRARY : L"\\" BP_CUDA_LIBRARY);
    }

    char path[BP_CUDA_PATH_SIZE];
    char problem[BP_CUDA_PATH_SIZE];
    bp_cuda_to_utf8(full, path);
    bp_cuda_attempt attempt = {BP_CUDA_UNLOADABLE, source, path, NULL, 0, 0};

    /* Even a driver that fails may have started threads, so none is ever unloaded. */
    void *library =
        LoadLibraryExW(full, NULL, LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR | LOAD_LIBRARY_SEARCH_SYSTEM32);
    if (!library) {
        bp_cuda_describe_error(GetLastError(), problem);
        attempt.problem = problem;
        if (GetFileAttributesW(full) == INVALID_FILE_ATTRIBUTES) {
            attempt.outcome = BP_CUDA_ABSENT;
        }
    } else if (bp_cuda_is_first_try(search, library)) {
        bp_cuda_start(search, library, &attempt);
    } else {
        return NULL;
    }
    if (search->report) {
        search->report(search->context, &attempt);
    }
    return attempt.outcome == BP_CUDA_READY ? library : NULL;
}

static inline void *bp_cuda_find(bp_cuda_search *search, const char *chosen) {
    if (strcmp(chosen, "auto") != 0 && strcmp(chosen, "system") != 0) {
        return strpbrk(chosen, "/\\")
                   ? bp_cuda_try_place(search, chosen, strlen(chosen), BP_CUDA_NAMED)
                   : NULL;
    }
    wchar_t wide[MAX_PATH] = {0};
    char system[BP_CUDA_PATH_SIZE];
    (void)GetSystemDirectoryW(wide, MAX_PATH);
    bp_cuda_to_utf8(wide, system);
    void *library = bp_cuda_try_place(search, system, strlen(system), BP_CUDA_SYSTEM);

    const char *directories = search->host->setting(search->host, "cuda.search_path");
    for (const char *rest = directories ? directories : ""; !library && *rest;) {
        const size_t length = strcspn(rest, ";");
        if (length > 0) {
            library = bp_cuda_try_place(search, rest, length, BP_CUDA_SYSTEM);
        }
        rest += rest[length] ? length + 1 : length;
    }
    return library;
}
