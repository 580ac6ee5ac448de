// NVIDIA's driver library, opened at run time. Nothing of CUDA is linked.
#pragma once

#include <string>

#include <cuda.h>

#include "backplane/adapter.hpp"
#include "diagnosis.hpp"

// cuda.h turns some of these names into their versioned forms, for members and symbols alike.
#define BP_CUDA_FUNCTIONS(X)                                                                       \
    X(cuInit)                                                                                      \
    X(cuDriverGetVersion)                                                                          \
    X(cuDeviceGetCount)                                                                            \
    X(cuDeviceGet)                                                                                 \
    X(cuDeviceGetName)                                                                             \
    X(cuDeviceGetAttribute)                                                                        \
    X(cuDeviceGetUuid_v2)                                                                          \
    X(cuDevicePrimaryCtxRetain)                                                                    \
    X(cuDevicePrimaryCtxRelease)                                                                   \
    X(cuCtxPushCurrent)                                                                            \
    X(cuCtxPopCurrent)                                                                             \
    X(cuMemGetInfo)                                                                                \
    X(cuMemAlloc)                                                                                  \
    X(cuMemFree)                                                                                   \
    X(cuMemHostAlloc)                                                                              \
    X(cuMemFreeHost)                                                                               \
    X(cuMemHostRegister)                                                                           \
    X(cuMemHostUnregister)                                                                         \
    X(cuMemcpyHtoDAsync)                                                                           \
    X(cuMemcpyDtoHAsync)                                                                           \
    X(cuMemcpyDtoDAsync)                                                                           \
    X(cuMemsetD8Async)                                                                             \
    X(cuModuleLoadData)                                                                            \
    X(cuModuleUnload)                                                                              \
    X(cuModuleGetFunction)                                                                         \
    X(cuFuncGetAttribute)                                                                          \
    X(cuFuncSetAttribute)                                                                          \
    X(cuLaunchKernelEx)                                                                            \
    X(cuStreamCreateWithPriority)                                                                  \
    X(cuStreamDestroy)                                                                             \
    X(cuStreamWaitEvent)                                                                           \
    X(cuStreamSynchronize)                                                                         \
    X(cuStreamBeginCapture)                                                                        \
    X(cuStreamEndCapture)                                                                          \
    X(cuGraphInstantiateWithFlags)                                                                 \
    X(cuGraphLaunch)                                                                               \
    X(cuGraphDestroy)                                                                              \
    X(cuGraphExecDestroy)                                                                          \
    X(cuEventCreate)                                                                               \
    X(cuEventDestroy)                                                                              \
    X(cuEventRecord)                                                                               \
    X(cuEventSynchronize)

namespace backplane::cuda {

struct Driver {
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define BP_DECLARE(name) decltype(&::name) name = nullptr;
    BP_CUDA_FUNCTIONS(BP_DECLARE)
#undef BP_DECLARE

    // cuEventElapsedTime in its first revision. Newer headers rename it to one that older drivers
    // of the same major version lack.
    CUresult (*elapsed_milliseconds)(float *milliseconds, CUevent from, CUevent to) = nullptr;

    std::string path;   // with links resolved
    std::string choice; // which of the machine's drivers it is, and why that one
    int version = 0;    // of the newest CUDA that it supports: 1000 * major + 10 * minor
};

class DriverError : public plugin::Failure {
public:
    DriverError(CUresult result, const char *action);

    CUresult result() const { return result_; }

private:
    CUresult result_;
};

// Opens and initializes it, or throws Unavailable. It is never unloaded: its threads live on.
Driver open_driver(const bp_host &host, int toolkit_version);

// Throws DriverError unless the call succeeded. `action` completes "cannot ...".
void check(CUresult result, const char *action);

} // namespace backplane::cuda
