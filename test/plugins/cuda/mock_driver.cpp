// A libcuda.so.1 or nvcuda.dll that computes nothing: every number that comes back from a card is
// 4. It is as strict as the real one about contexts, handles and bounds. Built with emulator/, it
// runs the kernels instead. Variables steer it:
//
//   MOCK_CUDA_VERSION      what cuDriverGetVersion says (default: the toolkit's)
//   MOCK_CUDA_COMPAT_VERSION  the same, in a copy of the library in a folder compat/
//   MOCK_CUDA_CARDS        how many there are (1)
//   MOCK_CUDA_CAPABILITY   of each, as 10 * major + minor (90)
//   MOCK_CUDA_INTEGRATED   1 if they share the host's memory
//   MOCK_CUDA_MEMORY       MiB on each (8192)
//   MOCK_CUDA_THREAD       1 for a thread that runs this library's code until the process ends
//   MOCK_CUDA_LOG          a file that hears of the loading, and at exit of what was left over
//   MOCK_CUDA_FAIL         FUNCTION=CODE. From 700 on, as in the real one, all later work fails too
//   MOCK_CUDA_FAIL_AFTER   only after this many calls of the function
//   MOCK_CUDA_FAIL_TIMES   only this often
//   MOCK_CUDA_FAIL_CARD    only on this card
//   MOCK_CUDA_FAIL_IN      only in a copy of the library whose path contains this
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <list>
#include <map>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include <cuda.h>

#include "../../../plugins/cuda/kernel_arguments.hpp"
#include "../../support/mock_system.hpp"
#include "emulator/launches.hpp"

namespace {

constexpr int kNoCard = -1;
constexpr bool kComputes = MOCK_CUDA_COMPUTES;

// Whatever the driver hands out, by its address.
struct Object {
    int card = kNoCard;
    size_t device_bytes = 0;
    bool keeps_time = false; // of an event
    std::chrono::steady_clock::time_point recorded;
    std::vector<emulator::Launch> launches; // of a graph
};

struct Function {
    CUmodule module;
    std::string name;
};

struct State {
    bool is_initialized = false;
    bool has_exited = false;
    CUresult lasting_error = CUDA_SUCCESS;
    int failing_calls = 0;
    int graph_launches = 0;
    size_t peak_bytes = 0;
    int retained[8] = {};      // by card; a context is the address of its count
    std::vector<int> contexts; // the current one is last
    std::map<uintptr_t, Object> objects;
    std::list<Function> functions;
    std::optional<Object> capture;
};

// Never destroyed, so that it can catch a call that comes too late.
State &state = *new State;

std::string text(const std::string &name) {
    const char *value = std::getenv(("MOCK_CUDA_" + name).c_str());
    return value ? value : "";
}

int number(const std::string &name, int otherwise) {
    return text(name).empty() ? otherwise : std::stoi(text(name));
}

void log(const std::string &line) {
    std::ofstream(text("LOG"), std::ios::app | std::ios::binary) << line << '\n';
}

const bool is_loaded = (log("loaded"), true);

std::string own_path() {
    return backplane::test::file_at(&is_loaded).string();
}

int current_card() {
    return state.contexts.empty() ? kNoCard : state.contexts.back();
}

CUresult planned_failure(const std::string &function, int card) {
    if (state.has_exited) {
        std::abort();
    }
    const std::string plan = text("FAIL");
    const size_t equals = plan.find('=');
    if (plan.substr(0, equals) != function.substr(0, function.find("_v")) ||
        number("FAIL_CARD", card) != card ||
        own_path().find(text("FAIL_IN")) == std::string::npos) {
        return CUDA_SUCCESS;
    }
    const int turn = state.failing_calls++ - number("FAIL_AFTER", 0);
    const bool fails = turn >= 0 && turn < number("FAIL_TIMES", INT32_MAX);
    return fails ? static_cast<CUresult>(std::stoi(plan.substr(equals + 1))) : CUDA_SUCCESS;
}

CUresult admit(const char *function, int card) {
    return state.is_initialized ? planned_failure(function, card) : CUDA_ERROR_NOT_INITIALIZED;
}

// `handles` must have been made in the current context.
CUresult admit_work(const char *function, std::initializer_list<const void *> handles) {
    if (current_card() == kNoCard || state.retained[current_card()] == 0) {
        return CUDA_ERROR_INVALID_CONTEXT;
    }
    for (const void *handle : handles) {
        const auto found = state.objects.find(reinterpret_cast<uintptr_t>(handle));
        if (found == state.objects.end() || found->second.card != current_card()) {
            return CUDA_ERROR_INVALID_HANDLE;
        }
    }
    const CUresult result = admit(function, current_card());
    if (result >= CUDA_ERROR_ILLEGAL_ADDRESS) {
        state.lasting_error = result;
    }
    return state.lasting_error != CUDA_SUCCESS ? state.lasting_error : result;
}

#define RETURN_ON_ERROR(call)                                                                      \
    if (const CUresult result = (call)) {                                                          \
        return result;                                                                             \
    }
#define NEEDS_CARD(card) RETURN_ON_ERROR(admit(__func__, card))
#define NEEDS_CONTEXT(...) RETURN_ON_ERROR(admit_work(__func__, {__VA_ARGS__}))

template <class Handle>
CUresult make(Handle *handle, size_t bytes = 1, Object object = {}) {
    const auto address = reinterpret_cast<uintptr_t>(std::malloc(bytes));
    object.card = current_card();
    state.objects[address] = object;
    *handle = (Handle)address; // a pointer, or a CUdeviceptr
    return CUDA_SUCCESS;
}

CUresult destroy(void *handle) {
    state.objects.erase(reinterpret_cast<uintptr_t>(handle));
    std::free(handle);
    return CUDA_SUCCESS;
}

Object &object_of(const void *handle) {
    return state.objects.at(reinterpret_cast<uintptr_t>(handle));
}

size_t total_memory() {
    return static_cast<size_t>(number("MEMORY", 8192)) << 20;
}

size_t free_memory() {
    size_t bytes = total_memory();
    for (const auto &[address, object] : state.objects) {
        bytes -= object.card == current_card() ? object.device_bytes : 0;
    }
    return bytes;
}

CUresult check_bounds(CUdeviceptr start, size_t bytes) {
    const auto after = state.objects.upper_bound(start);
    if (after == state.objects.begin()) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    const auto &[address, object] = *std::prev(after);
    const bool is_inside =
        object.card == current_card() && start + bytes <= address + object.device_bytes;
    return is_inside ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult copy(void *to, const void *from, size_t bytes, CUresult bounds) {
    if (kComputes && bounds == CUDA_SUCCESS) {
        std::memmove(to, from, bytes);
    }
    return bounds;
}

void *on_host(CUdeviceptr address) {
    return reinterpret_cast<void *>(address);
}

const Function &function_of(CUfunction handle) {
    return *reinterpret_cast<Function *>(handle);
}

} // namespace

// Objects and references to contexts that have not been given back.
extern "C" int mock_cuda_leftovers() {
    auto count = static_cast<int>(state.objects.size() + state.contexts.size());
    for (const int references : state.retained) {
        count += std::abs(references);
    }
    return count;
}

// ---- The driver and its cards ------------------------------------------------------------------

CUresult cuInit(unsigned /*flags*/) {
    if (number("THREAD", 0) != 0) {
        std::thread([] {
            while (true) {
                std::this_thread::yield();
            }
        }).detach();
    }
    RETURN_ON_ERROR(planned_failure(__func__, kNoCard))
    if (!state.is_initialized) {
        state.is_initialized = true;
        std::atexit([] {
            state.has_exited = true;
            log("graph launches: " + std::to_string(state.graph_launches));
            log("peak MiB: " + std::to_string(state.peak_bytes >> 20));
            log("leftovers: " + std::to_string(mock_cuda_leftovers()));
        });
    }
    return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version) {
    const bool is_compat = own_path().find("/compat/") != std::string::npos;
    *version = number(is_compat ? "COMPAT_VERSION" : "VERSION", CUDA_VERSION);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
    NEEDS_CARD(kNoCard)
    *count = number("CARDS", 1);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    NEEDS_CARD(ordinal)
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int size, CUdevice device) {
    NEEDS_CARD(device)
    std::snprintf(name, size, "Mock %c", 'A' + device);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice device) {
    NEEDS_CARD(device)
    for (int i = 0; i < 16; ++i) {
        uuid->bytes[i] = static_cast<char>(0xa0 + 0x10 * device + i);
    }
    return CUDA_SUCCESS;
}

// Those that are not listed are unknown, as new ones are to an old driver.
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    NEEDS_CARD(device)
    const std::map<CUdevice_attribute, int> values = {
        {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, number("CAPABILITY", 90) / 10},
        {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, number("CAPABILITY", 90) % 10},
        {CU_DEVICE_ATTRIBUTE_INTEGRATED, number("INTEGRATED", 0)},
        {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 132},
        {CU_DEVICE_ATTRIBUTE_CLOCK_RATE, 1'980'000},
        {CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, 2'619'000},
        {CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH, 5120},
        {CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, 50 << 20},
        {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 227 << 10},
        {CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK, 1024},
        {CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X, 1024},
        {CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y, 1024},
        {CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z, 64},
        {CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X, INT32_MAX},
        {CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y, 65535},
        {CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z, 65535},
        {CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID, 0},
        {CU_DEVICE_ATTRIBUTE_PCI_BUS_ID, 0x3b + device},
        {CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID, 0},
    };
    if (!values.contains(attribute)) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    *value = values.at(attribute);
    return CUDA_SUCCESS;
}

// ---- Contexts ----------------------------------------------------------------------------------

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    NEEDS_CARD(device)
    *context = reinterpret_cast<CUcontext>(&++state.retained[device]);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
    NEEDS_CARD(device)
    --state.retained[device];
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
    NEEDS_CARD(kNoCard)
    state.contexts.push_back(static_cast<int>(reinterpret_cast<int *>(context) - state.retained));
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext * /*context*/) {
    if (state.contexts.empty()) {
        return CUDA_ERROR_INVALID_CONTEXT;
    }
    state.contexts.pop_back();
    return CUDA_SUCCESS;
}

// ---- Memory ------------------------------------------------------------------------------------

CUresult cuMemGetInfo(size_t *free, size_t *total) {
    NEEDS_CONTEXT()
    *free = free_memory();
    *total = total_memory();
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes) {
    NEEDS_CONTEXT()
    if (bytes == 0) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    if (bytes > free_memory()) {
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    state.peak_bytes = std::max(state.peak_bytes, total_memory() - free_memory() + bytes);
    return make(address, bytes, {.device_bytes = bytes});
}

CUresult cuMemFree(CUdeviceptr address) {
    NEEDS_CONTEXT(reinterpret_cast<void *>(address))
    return destroy(reinterpret_cast<void *>(address));
}

CUresult cuMemHostAlloc(void **memory, size_t bytes, unsigned /*flags*/) {
    NEEDS_CONTEXT()
    return make(memory, bytes);
}

CUresult cuMemFreeHost(void *memory) {
    NEEDS_CONTEXT(memory)
    return destroy(memory);
}

CUresult cuMemHostRegister(void *memory, size_t /*bytes*/, unsigned /*flags*/) {
    NEEDS_CONTEXT()
    const bool is_new =
        state.objects.try_emplace(reinterpret_cast<uintptr_t>(memory), Object{current_card()})
            .second;
    return is_new ? CUDA_SUCCESS : CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
}

CUresult cuMemHostUnregister(void *memory) {
    NEEDS_CONTEXT(memory)
    state.objects.erase(reinterpret_cast<uintptr_t>(memory));
    return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t bytes, CUstream stream) {
    NEEDS_CONTEXT(stream)
    return copy(on_host(to), from, bytes, check_bounds(to, bytes));
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t bytes, CUstream stream) {
    NEEDS_CONTEXT(stream)
    std::fill_n(static_cast<float *>(to), bytes / sizeof(float), 4.0F);
    return copy(to, on_host(from), bytes, check_bounds(from, bytes));
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
    NEEDS_CONTEXT(stream)
    RETURN_ON_ERROR(check_bounds(from, bytes))
    return copy(on_host(to), on_host(from), bytes, check_bounds(to, bytes));
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes, CUstream stream) {
    NEEDS_CONTEXT(stream)
    RETURN_ON_ERROR(check_bounds(to, bytes))
    if constexpr (kComputes) {
        std::memset(on_host(to), value, bytes);
    }
    return CUDA_SUCCESS;
}

// ---- Kernels -----------------------------------------------------------------------------------

CUresult cuModuleLoadData(CUmodule *module, const void * /*image*/) {
    NEEDS_CONTEXT()
    return make(module);
}

CUresult cuModuleUnload(CUmodule module) {
    NEEDS_CONTEXT(module)
    return destroy(module);
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    NEEDS_CONTEXT(module)
    state.functions.push_back({module, name});
    *function = reinterpret_cast<CUfunction>(&state.functions.back());
    return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
    NEEDS_CONTEXT(function_of(function).module)
    *value = attribute == CU_FUNC_ATTRIBUTE_PTX_VERSION             ? number("CAPABILITY", 90)
             : attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 256
                                                                    : 0;
    return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    NEEDS_CONTEXT(function_of(function).module)
    if (attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) {
        log("shared memory: " + std::to_string(value));
    }
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **arguments,
                          void ** /*extra*/) {
    NEEDS_CONTEXT(config->hStream, function_of(function).module)
    if (config->blockDimX > 1024 || config->gridDimY > 65535 || config->gridDimZ > 65535) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    if constexpr (kComputes) {
        const emulator::Launch launch =
            emulator::make_launch(function_of(function).name, *arguments,
                                  {{config->gridDimX, config->gridDimY, config->gridDimZ},
                                   config->blockDimX,
                                   config->sharedMemBytes});
        state.capture ? state.capture->launches.push_back(launch) : launch();
    } else if (function_of(function).name == std::string_view("carry")) {
        // This kernel's copies to the host stand in for those of the copy engine.
        const auto &carried = *static_cast<const backplane::cuda::CarryArguments *>(*arguments);
        for (const auto &[from, to, words] : carried.copies) {
            const auto address = reinterpret_cast<CUdeviceptr>(from);
            if (words != 0 && check_bounds(address, 1) == CUDA_SUCCESS) {
                RETURN_ON_ERROR(cuMemcpyDtoHAsync(to, address, sizeof *to * words, config->hStream))
            }
        }
    }
    return CUDA_SUCCESS;
}

// ---- Streams, graphs and events ----------------------------------------------------------------

CUresult cuStreamCreateWithPriority(CUstream *stream, unsigned /*flags*/, int /*priority*/) {
    NEEDS_CONTEXT()
    return make(stream);
}

CUresult cuStreamDestroy(CUstream stream) {
    NEEDS_CONTEXT(stream)
    return destroy(stream);
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned /*flags*/) {
    NEEDS_CONTEXT(stream, event)
    return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
    NEEDS_CONTEXT(stream)
    return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode /*mode*/) {
    NEEDS_CONTEXT(stream)
    state.capture.emplace();
    return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
    NEEDS_CONTEXT(stream)
    return make(graph, 1, *std::exchange(state.capture, {}));
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph,
                                     unsigned long long /*flags*/) {
    NEEDS_CONTEXT(graph)
    return make(executable, 1, object_of(graph));
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
    NEEDS_CONTEXT(executable, stream)
    ++state.graph_launches;
    for (const emulator::Launch &launch : object_of(executable).launches) {
        launch();
    }
    return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) {
    NEEDS_CONTEXT(graph)
    return destroy(graph);
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
    NEEDS_CONTEXT(executable)
    return destroy(executable);
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
    NEEDS_CONTEXT()
    return make(event, 1, {.keeps_time = (flags & CU_EVENT_DISABLE_TIMING) == 0});
}

CUresult cuEventDestroy(CUevent event) {
    NEEDS_CONTEXT(event)
    return destroy(event);
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    NEEDS_CONTEXT(event, stream)
    object_of(event).recorded = std::chrono::steady_clock::now();
    return CUDA_SUCCESS;
}

CUresult cuEventSynchronize(CUevent event) {
    NEEDS_CONTEXT(event)
    return CUDA_SUCCESS;
}

// Only the first revision, as in a driver for CUDA 12.2.
#undef cuEventElapsedTime
extern "C" CUresult cuEventElapsedTime(float *milliseconds, CUevent from, CUevent to) {
    NEEDS_CONTEXT(from, to)
    for (const Object &event : {object_of(from), object_of(to)}) {
        if (!event.keeps_time || event.recorded.time_since_epoch().count() == 0) {
            return CUDA_ERROR_INVALID_HANDLE;
        }
    }
    const auto elapsed = object_of(to).recorded - object_of(from).recorded;
    *milliseconds = std::chrono::duration<float, std::milli>(elapsed).count();
    return CUDA_SUCCESS;
}
