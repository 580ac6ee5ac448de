// One usable GPU: its context, its kernels, and the limits that launches are fitted to.
#pragma once

#include <map>
#include <mutex>

#include "context.hpp"

namespace backplane::cuda {

struct CardSettings {
    bool portable = false;      // run the PTX, as a card without machine code of its own does
    uint32_t shared_memory = 0; // bytes that a block may use; 0 for the card's limit
};

struct Kernel {
    CUfunction function = nullptr;
    uint32_t max_threads = 0; // of a block, as its launch bounds have it
    uint32_t max_shared_bytes = 0;

    // Compiled for compute capability 9.0 or later: it waits for its predecessor itself, and its
    // ring of stages is driven by the copy engine.
    bool is_modern = false;
    bool is_hopper = false; // compiled for 9.0 itself
    bool has_fp8 = false;   // its code may use FP8 tensor cores
};

class Card {
public:
    // Loads the smallest module, and so fails here if the card can run none.
    Card(const Driver &driver, CUdevice device, const CardSettings &settings);

    const Context &context() const { return context_; }
    uint32_t multiprocessors() const { return multiprocessors_; }
    bool runs_portable_code() const { return portable_; }

    // Loads the module when it is first needed. Call it inside a Scope.
    Kernel kernel(const std::string &module, const std::string &name);

private:
    CUmodule load(const std::string &module);

    Context context_;
    uint32_t multiprocessors_;
    uint32_t shared_bytes_;
    bool portable_;

    std::mutex mutex_; // sessions on one card may run on different threads
    std::map<std::string, Owned<CUmodule>> modules_;
    std::map<std::string, Kernel> kernels_;
};

} // namespace backplane::cuda
