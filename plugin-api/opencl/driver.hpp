// Opens OpenCL at run time. A plugin that linked to it could not load where it is missing, and so
// could not say what to install.
#pragma once

#include <dlfcn.h>

#include <memory>
#include <string>

#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>

#include "backplane/adapter.hpp"

namespace opencl {

using backplane::plugin::Failure;

#define OPENCL_FUNCTION(name) decltype(&cl##name) name = find<decltype(&cl##name)>("cl" #name)

// The library is never closed, since a driver may leave threads behind.
class Driver {
    template <class Function>
    Function find(const char *name) {
        void *address = library_ ? dlsym(library_, name) : nullptr;
        if (!address) {
            throw std::runtime_error(library_ ? std::string("libOpenCL.so.1 lacks ") + name
                                              : "libOpenCL.so.1 cannot be opened");
        }
        return reinterpret_cast<Function>(address);
    }

    void *library_ = dlopen("libOpenCL.so.1", RTLD_NOW | RTLD_LOCAL);

public:
    OPENCL_FUNCTION(GetPlatformIDs);
    OPENCL_FUNCTION(GetDeviceIDs);
    OPENCL_FUNCTION(GetDeviceInfo);
    OPENCL_FUNCTION(CreateContext);
    OPENCL_FUNCTION(ReleaseContext);
    OPENCL_FUNCTION(CreateProgramWithSource);
    OPENCL_FUNCTION(BuildProgram);
    OPENCL_FUNCTION(ReleaseProgram);
    OPENCL_FUNCTION(CreateKernel);
    OPENCL_FUNCTION(SetKernelArg);
    OPENCL_FUNCTION(ReleaseKernel);
    OPENCL_FUNCTION(CreateCommandQueue);
    OPENCL_FUNCTION(Flush);
    OPENCL_FUNCTION(Finish);
    OPENCL_FUNCTION(ReleaseCommandQueue);
    OPENCL_FUNCTION(CreateBuffer);
    OPENCL_FUNCTION(ReleaseMemObject);
    OPENCL_FUNCTION(EnqueueWriteBuffer);
    OPENCL_FUNCTION(EnqueueReadBuffer);
    OPENCL_FUNCTION(EnqueueCopyBuffer);
    OPENCL_FUNCTION(EnqueueNDRangeKernel);
    OPENCL_FUNCTION(EnqueueMarkerWithWaitList);
    OPENCL_FUNCTION(WaitForEvents);
    OPENCL_FUNCTION(ReleaseEvent);
};

// The first call throws if there is no driver.
inline const Driver &cl() {
    static const Driver driver;
    return driver;
}

// BP_OUT_OF_MEMORY lets the host try again with a smaller cache.
inline void check(cl_int code, const char *action) {
    if (code != CL_SUCCESS) {
        const bool is_full = code == CL_MEM_OBJECT_ALLOCATION_FAILURE ||
                             code == CL_OUT_OF_HOST_MEMORY || code == CL_INVALID_BUFFER_SIZE;
        throw Failure(is_full ? BP_OUT_OF_MEMORY : BP_FAILED,
                      std::string("OpenCL cannot ") + action + ": error " + std::to_string(code));
    }
}

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cl_int (*)(Handle)>;

// Calls a function whose last parameter receives its error, and owns what it returns.
template <class Handle, class Create, class... Arguments>
Owned<Handle> make(const char *action, cl_int (*release)(Handle), Create create,
                   Arguments... arguments) {
    cl_int code = CL_SUCCESS;
    Owned<Handle> object(create(arguments..., &code), release);
    check(code, action);
    return object;
}

} // namespace opencl
