#include "driver.hpp"

#include <dlfcn.h>

#define BP_TEXT(name) #name

namespace backplane::cuda {

Driver open_driver(const bp_host &) {
    Driver driver{.path = "libcuda.so.1"};
    void *library = dlopen(driver.path.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (!library) {
        throw Unavailable("there is no NVIDIA driver", "install it if this machine has such a card");
    }
#define BP_RESOLVE(name)                                                                           \
    driver.name = reinterpret_cast<decltype(driver.name)>(dlsym(library, BP_TEXT(name)));          \
    if (!driver.name) {                                                                            \
        throw Unavailable("the driver lacks " BP_TEXT(name), "update it");                         \
    }
    BP_CUDA_FUNCTIONS(BP_RESOLVE)
    check(driver.cuInit(0), "initialize the driver");
    check(driver.cuDriverGetVersion(&driver.version), "read the driver's version");
    return driver;
}

void check(CUresult result, const char *action) {
    if (result != CUDA_SUCCESS) {
        throw plugin::Failure(result == CUDA_ERROR_OUT_OF_MEMORY ? BP_OUT_OF_MEMORY : BP_FAILED,
                              std::string("cannot ") + action + ": error " + std::to_string(result));
    }
}

} // namespace backplane::cuda
