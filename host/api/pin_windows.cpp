// Keeps the library loaded until the process ends, whatever FreeLibrary is told.
#include "backplane/win32.hpp"

extern "C" BOOL WINAPI DllMain(HINSTANCE library, DWORD reason, void *) {
    HMODULE pinned = nullptr;
    return reason != DLL_PROCESS_ATTACH ||
           GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_PIN |
                                  GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS,
                              reinterpret_cast<const wchar_t *>(library), &pinned);
}
