#include "flight.hpp"

#include <algorithm>
#include <bit>
#include <utility>

namespace backplane::vulkan {
namespace {

// A fraction of a second on the slowest integrated GPUs.
constexpr uint64_t kSubmissionWork = uint64_t{1} << 35;

constexpr VkAccessFlags kShaderAccess = VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_SHADER_WRITE_BIT;

} // namespace

Flight::Flight(Gpu &gpu, Pipelines &pipelines)
    : gpu_(gpu), api_(gpu.api()), pipelines_(pipelines),
      pool_(gpu.make(api_.vkCreateCommandPool, api_.vkDestroyCommandPool,
                     VkCommandPoolCreateInfo{.sType = VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO,
                                             .queueFamilyIndex = gpu.hardware().queue_family},
                     "make a command pool")),
      fence_(gpu.make(api_.vkCreateFence, api_.vkDestroyFence,
                      VkFenceCreateInfo{.sType = VK_STRUCTURE_TYPE_FENCE_CREATE_INFO},
                      "make a fence")) {}

void Flight::begin(size_t upload_bytes, size_t download_bytes) {
    wait();
    reserve(uploads_, upload_bytes, Buffer::Place::kUpload);
    reserve(downloads_, download_bytes, Buffer::Place::kDownload);

    check(api_.vkResetCommandPool(gpu_.device(), pool_.get(), 0), "reset commands");
    buffers_used_ = 0;
    timestamp_count_ = 0;
    work_ = 0;
    waiting_.clear();
    begin_commands();
    transfer_barrier();
}

void Flight::renew_uploads(size_t bytes) {
    std::swap(uploads_, other_uploads_);
    reserve(uploads_, bytes, Buffer::Place::kUpload);
}

void Flight::reserve(Buffer &buffer, size_t bytes, Buffer::Place place) const {
    if (bytes > buffer.size()) {
        buffer = Buffer(gpu_, std::bit_ceil(std::max<size_t>(bytes, 64 << 10)), place);
    }
}

void Flight::begin_commands() {
    if (buffers_used_ == command_buffers_.size()) {
        const VkCommandBufferAllocateInfo info{.sType =
                                                   VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO,
                                               .commandPool = pool_.get(),
                                               .commandBufferCount = 1};
        check(api_.vkAllocateCommandBuffers(gpu_.device(), &info, &commands_), "allocate commands");
        command_buffers_.push_back(commands_);
    }
    commands_ = command_buffers_[buffers_used_++];
    const VkCommandBufferBeginInfo info{.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO,
                                        .flags = VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT};
    check(api_.vkBeginCommandBuffer(commands_, &info), "record commands");
    bound_ = VK_NULL_HANDLE;
}

void Flight::submit_commands(VkFence fence, Timeline signalled) {
    for (const auto &command : std::exchange(waiting_, {})) {
        command();
    }
    check(api_.vkEndCommandBuffer(commands_), "record commands");
    gpu_.submit(commands_, fence, std::exchange(awaited_, {}), signalled);
}

void Flight::copy(const Buffer &source, size_t from, const Buffer &target, size_t to,
                  size_t bytes) {
    if (bytes > 0) {
        const VkBufferCopy region{from, to, bytes};
        record([this, region, in = source.handle(), out = target.handle()] {
            api_.vkCmdCopyBuffer(commands_, in, out, 1, &region);
        });
    }
}

void Flight::record_dispatch(VkPipeline pipeline, const Grid &grid, const void *arguments,
                             uint32_t size) {
    if (std::exchange(bound_, pipeline) != pipeline) {
        api_.vkCmdBindPipeline(commands_, VK_PIPELINE_BIND_POINT_COMPUTE, pipeline);
    }
    api_.vkCmdPushConstants(commands_, pipelines_.layout(), VK_SHADER_STAGE_COMPUTE_BIT, 0, size,
                            arguments);
    api_.vkCmdDispatch(commands_, grid[0], grid[1], grid[2]);
}

void Flight::record_barrier(VkPipelineStageFlags stages, VkAccessFlags accesses) {
    const VkMemoryBarrier memory{.sType = VK_STRUCTURE_TYPE_MEMORY_BARRIER,
                                 .srcAccessMask = accesses,
                                 .dstAccessMask = accesses};
    record([=, this] {
        api_.vkCmdPipelineBarrier(commands_, stages, stages, 0, 1, &memory, 0, nullptr, 0, nullptr);
    });
}

void Flight::barrier() {
    record_barrier(VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT, kShaderAccess);
}

void Flight::transfer_barrier() {
    record_barrier(VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | VK_PIPELINE_STAGE_TRANSFER_BIT |
                       VK_PIPELINE_STAGE_HOST_BIT,
                   kShaderAccess | VK_ACCESS_TRANSFER_READ_BIT | VK_ACCESS_TRANSFER_WRITE_BIT |
                       VK_ACCESS_HOST_READ_BIT);
}

void Flight::count_work(uint64_t multiplications) {
    work_ += multiplications;
    if (work_ >= kSubmissionWork) {
        work_ = 0;
        record([this] { flush(); });
    }
}

void Flight::reserve_timestamps(uint32_t count) {
    if (count > timestamp_room_) {
        timestamps_ =
            gpu_.make(api_.vkCreateQueryPool, api_.vkDestroyQueryPool,
                      VkQueryPoolCreateInfo{.sType = VK_STRUCTURE_TYPE_QUERY_POOL_CREATE_INFO,
                                            .queryType = VK_QUERY_TYPE_TIMESTAMP,
                                            .queryCount = count},
                      "make timestamps");
        timestamp_room_ = count;
    }
    record([=, this] { api_.vkCmdResetQueryPool(commands_, timestamps_.get(), 0, count); });
}

void Flight::timestamp() {
    record([this, index = timestamp_count_++] {
        api_.vkCmdWriteTimestamp(commands_, VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, timestamps_.get(),
                                 index);
    });
}

std::vector<double> Flight::seconds() const {
    std::vector<uint64_t> ticks(timestamp_count_);
    check(api_.vkGetQueryPoolResults(gpu_.device(), timestamps_.get(), 0, timestamp_count_,
                                     ticks.size() * sizeof(uint64_t), ticks.data(),
                                     sizeof(uint64_t),
                                     VK_QUERY_RESULT_64_BIT | VK_QUERY_RESULT_WAIT_BIT),
          "read timestamps");
    const Hardware &hardware = gpu_.hardware();
    const uint64_t valid = UINT64_MAX >> (64 - hardware.timestamp_bits);
    std::vector<double> since_first(ticks.size());
    std::ranges::transform(ticks, since_first.begin(), [&](uint64_t tick) {
        return 1e-9 * hardware.properties.limits.timestampPeriod *
               static_cast<double>((tick - ticks[0]) & valid);
    });
    return since_first;
}

void Flight::flush(Timeline signalled) {
    submit_commands(VK_NULL_HANDLE, signalled);
    begin_commands();
}

void Flight::await(Timeline point) {
    flush();
    awaited_ = point;
}

void Flight::submit() {
    transfer_barrier();
    submit_commands(fence_.get());
    is_submitted_ = true;
}

void Flight::wait() {
    if (std::exchange(is_submitted_, false)) {
        VkFence fence = fence_.get();
        check(api_.vkWaitForFences(gpu_.device(), 1, &fence, VK_TRUE, UINT64_MAX), "finish a step");
        kept_.clear();
        check(api_.vkResetFences(gpu_.device(), 1, &fence), "finish a step");
    }
}

} // namespace backplane::vulkan
