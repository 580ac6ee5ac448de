#include "session.hpp"

#include <algorithm>
#include <cstring>
#include <vector>

#include <fmt/core.h>

#include "backplane/helpers.h"

namespace backplane {
namespace {

std::string failure_text(std::string_view task, const bp_error &error) {
    const std::string_view cause(error.message, strnlen(error.message, sizeof error.message));
    return fmt::format("cannot {}: {}", task, cause.empty() ? "the plugin gave no reason" : cause);
}

// Calls a function of the plugin, whose last parameter is a bp_error, and throws if it fails.
template <typename Function, typename... Arguments>
void call(const Device &device, std::string_view task, Function function, Arguments... arguments) {
    bp_error error{};
    if (const bp_status status = function(arguments..., &error); status != BP_OK) {
        throw DeviceError(status, device, failure_text(task, error));
    }
}

bp_status read_weight(void *context, uint64_t offset, uint64_t size, void *destination,
                      bp_error *error) noexcept {
    try {
        static_cast<WeightSource *>(context)->read(offset,
                                                   {static_cast<std::byte *>(destination), size});
        return BP_OK;
    } catch (const std::exception &failure) {
        return bp_fail(error, BP_FAILED, failure.what());
    }
}

const bp_offload *offload_of(const Device &device) {
    return device.extension<bp_offload>(BP_EXTENSION_OFFLOAD);
}

} // namespace

DeviceError::DeviceError(bp_status status, const Device &device, const std::string &message)
    : std::runtime_error(fmt::format("{} ({}) {}", device.id, device.plugin_name, message)),
      status_(status), device_id_(device.id) {}

std::optional<bp_memory_estimate> estimate_memory(const Device &device,
                                                  std::span<const bp_graph> graphs) {
    if (!device.plugin->estimate) {
        return std::nullopt;
    }
    std::vector<const bp_graph *> pointers;
    for (const bp_graph &graph : graphs) {
        pointers.push_back(&graph);
    }
    bp_memory_estimate estimate{.struct_size = sizeof estimate};
    call(device, "estimate its memory", device.plugin->estimate, device.handle, pointers.data(),
         static_cast<uint32_t>(pointers.size()), &estimate);
    return estimate;
}

bool can_stream(const Device &device) {
    const auto *streaming = device.extension<bp_streaming>(BP_EXTENSION_STREAMING);
    return streaming && streaming->can_stream(device.handle);
}

bool can_stream_experts(const Device &device) {
    return can_stream(device) && offload_of(device);
}

bool can_cache_experts(const Device &device) {
    return can_stream_experts(device) && offload_of(device)->create_slots &&
           offload_of(device)->fill_slots;
}

Session::Session(Device device, uint32_t thread_count)
    : device_(std::move(device)),
      handle_(nullptr, {device_.plugin->close_session, std::make_shared<TurnLock>()}) {
    const bp_session_options options{.struct_size = sizeof options, .thread_count = thread_count};
    bp_session *session = nullptr;
    bp_error error{};
    if (const bp_status status =
            device_.plugin->open_session(device_.handle, &options, &session, &error);
        status != BP_OK) {
        throw DeviceError(status, device_,
                          failure_text("open a session", error) +
                              "; --device chooses another of those that --list-devices shows");
    }
    handle_.reset(session);
}

void Session::fill_slots(std::span<const bp_slot_fill> fills) const {
    const bp_array array{fills.data(), static_cast<uint32_t>(fills.size()), sizeof(bp_slot_fill)};
    const std::lock_guard turn(*turns());
    call(device_, "cache experts", offload_of(device_)->fill_slots, handle(), &array);
}

Weight::Weight(const Session &session, const bp_weight_info &info, WeightSource source)
    : state_(std::make_unique<State>(
          State{std::move(source),
                {nullptr, {session.device().plugin->destroy_weight, session.turns()}}})) {
    const Device &device = session.device();
    const bp_weight_source offered{.struct_size = sizeof offered,
                                   .name = state_->source.name.c_str(),
                                   .context = &state_->source,
                                   .read = read_weight,
                                   .mapping = state_->source.mapping};
    bp_weight *weight = nullptr;
    const std::lock_guard turn(*session.turns());
    call(device, "load " + state_->source.name, device.plugin->create_weight, session.handle(),
         &info, &offered, &weight);
    state_->handle.reset(weight);
}

Weight::Weight(const Session &session, const Weight &experts, uint32_t count)
    : state_(std::make_unique<State>(
          State{{}, {nullptr, {session.device().plugin->destroy_weight, session.turns()}}})) {
    const Device &device = session.device();
    bp_weight *slots = nullptr;
    const std::lock_guard turn(*session.turns());
    call(device, "make slots for " + experts.state_->source.name, offload_of(device)->create_slots,
         experts.handle(), count, &slots);
    state_->handle.reset(slots);
}

bool Weight::borrow(const Device &device, const Weight &lender, const Device &lenders_device) {
    const auto *lending = lenders_device.extension<bp_lending>(BP_EXTENSION_LENDING);
    const bp_offload *offload = offload_of(device);
    bp_loan loan{.struct_size = sizeof loan};
    const std::lock_guard turn(*lender.state_->handle.get_deleter().turns);
    return lending && offload && offload->borrow && lending->lend(lender.handle(), &loan) &&
           offload->borrow(handle(), &loan);
}

Cache::Cache(const Session &session, const bp_cache_info &info)
    : device_(session.device()),
      handle_(nullptr, {device_.plugin->destroy_cache, session.turns()}) {
    if (!device_.plugin->create_cache) {
        throw DeviceError(BP_UNSUPPORTED, device_, "cannot make a cache: the plugin has none");
    }
    bp_cache *cache = nullptr;
    const std::lock_guard turn(*session.turns());
    call(device_, "make a cache", device_.plugin->create_cache, session.handle(), &info, &cache);
    handle_.reset(cache);
}

void Cache::copy_page(uint32_t from, uint32_t to) {
    const std::lock_guard turn(*handle_.get_deleter().turns);
    call(device_, "copy a page", device_.plugin->copy_page, handle(), from, to);
}

Program::Program(const Session &session, const bp_graph &graph, std::span<bp_weight *const> weights,
                 std::span<bp_cache *const> caches)
    : device_(session.device()),
      handle_(nullptr, {device_.plugin->destroy_program, session.turns()}) {
    bp_program *program = nullptr;
    const std::lock_guard turn(*session.turns());
    call(device_, "compile a graph", device_.plugin->compile, session.handle(), &graph,
         weights.data(), caches.data(), &program);
    handle_.reset(program);
}

void Program::submit(const bp_step &step) {
    const std::lock_guard turn(*handle_.get_deleter().turns);
    call(device_, "start a step", device_.plugin->submit, handle_.get(), &step);
}

void Program::sample(std::span<const bp_sampling> rows) {
    if (!device_.plugin->sample) {
        throw DeviceError(BP_UNSUPPORTED, device_, "cannot sample: its table lacks `sample`");
    }
    const bp_array array{rows.data(), static_cast<uint32_t>(rows.size()), sizeof(bp_sampling)};
    const std::lock_guard turn(*handle_.get_deleter().turns);
    call(device_, "sample", device_.plugin->sample, handle_.get(), &array);
}

void Program::wait() {
    if (device_.plugin->wait) {
        const std::lock_guard turn(*handle_.get_deleter().turns);
        call(device_, "finish a step", device_.plugin->wait, handle_.get());
    }
}

bool Program::start_profile() {
    profiling_ = device_.extension<bp_profiling>(BP_EXTENSION_PROFILE);
    if (profiling_) {
        call(device_, "time its steps", profiling_->start, handle_.get());
    }
    return profiling_ != nullptr;
}

std::vector<bp_span> Program::spans() const {
    const bp_array array = profiling_ ? profiling_->spans(handle_.get()) : bp_array{};
    std::vector<bp_span> spans(array.count);
    for (uint32_t i = 0; i < array.count; ++i) {
        std::memcpy(&spans[i], bp_element(&array, i),
                    std::min<size_t>(array.stride, sizeof(bp_span)));
    }
    return spans;
}

} // namespace backplane
