#include "card.hpp"

#include <algorithm>

#include "images.hpp"

namespace backplane::cuda {

Card::Card(const Driver &driver, CUdevice device, const CardSettings &settings)
    : context_(driver, device),
      multiprocessors_(context_.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)),
      shared_bytes_(context_.attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)),
      portable_(settings.portable) {
    if (settings.shared_memory != 0) {
        // The machine code for cards with a copy engine counts on all of their shared memory.
        portable_ |= settings.shared_memory < shared_bytes_ &&
                     context_.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) >= 9;
        shared_bytes_ = std::min(shared_bytes_, settings.shared_memory);
    }
    const Context::Scope scope(context_);
    kernel("top_k", "top_k");
}

CUmodule Card::load(const std::string &module) {
    Owned<CUmodule> &loaded = modules_[module];
    if (!loaded) {
        const Driver &driver = context_.driver();
        const Image &image = *std::ranges::find(images(), module, &Image::name);
        CUmodule handle = nullptr;
        CUresult result =
            driver.cuModuleLoadData(&handle, portable_ ? image.portable : image.native);
        if (result == CUDA_ERROR_NO_BINARY_FOR_GPU && !portable_) {
            portable_ = true;
            result = driver.cuModuleLoadData(&handle, image.portable);
        }
        check(result, "load the kernels");
        loaded = {handle, {&context_, driver.cuModuleUnload}};
    }
    return loaded.get();
}

Kernel Card::kernel(const std::string &module, const std::string &name) {
    const std::lock_guard lock(mutex_);
    if (const auto found = kernels_.find(name); found != kernels_.end()) {
        return found->second;
    }

    const Driver &driver = context_.driver();
    CUfunction function = nullptr;
    check(driver.cuModuleGetFunction(&function, load(module), name.c_str()), "find a kernel");
    const auto attribute = [&](CUfunction_attribute which) {
        int value = 0;
        check(driver.cuFuncGetAttribute(&value, which, function), "query a kernel");
        return value;
    };
    const int dynamic_bytes =
        static_cast<int>(shared_bytes_) - attribute(CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES);
    check(driver.cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                    dynamic_bytes),
          "give a kernel its shared memory");
    return kernels_[name] = {
               .function = function,
               .max_threads =
                   static_cast<uint32_t>(attribute(CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)),
               .max_shared_bytes = static_cast<uint32_t>(dynamic_bytes),
               .is_modern = attribute(CU_FUNC_ATTRIBUTE_PTX_VERSION) >= 90,
               .is_hopper = attribute(CU_FUNC_ATTRIBUTE_PTX_VERSION) == 90,
               .has_fp8 = CUDA_VERSION >= 12040 && attribute(CU_FUNC_ATTRIBUTE_PTX_VERSION) >= 89};
}

} // namespace backplane::cuda
