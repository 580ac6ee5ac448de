// A batch of commands on its way through the queue, with the host memory that it copies.
#pragma once

#include <algorithm>
#include <array>
#include <functional>

#include "pipelines.hpp"

namespace backplane::vulkan {

using Grid = std::array<uint32_t, 3>;

class Flight {
public:
    Flight(Gpu &gpu, Pipelines &pipelines);

    // Its commands come after all that was submitted before. The staging buffers get at least
    // these sizes.
    void begin(size_t upload_bytes = 0, size_t download_bytes = 0);

    // Changes to a second staging buffer of at least this size, since commands that have been
    // submitted may still read the first. Call it at most once after `begin`.
    void renew_uploads(size_t bytes);

    std::byte *uploads() const { return uploads_.mapping(); }
    const std::byte *downloads() const { return downloads_.mapping(); }

    void upload(size_t from, const Buffer &buffer, size_t to, size_t bytes) {
        copy(uploads_, from, buffer, to, bytes);
    }
    void download(const Buffer &buffer, size_t from, size_t to, size_t bytes) {
        copy(buffer, from, downloads_, to, bytes);
    }
    void copy(const Buffer &source, size_t from, const Buffer &target, size_t to, size_t bytes);

    // Does nothing for an empty grid. Dispatches may overlap until the next barrier.
    template <class Arguments>
    void dispatch(const ShaderVariant &shader, const Grid &grid, const Arguments &arguments) {
        static_assert(sizeof arguments <= kPushConstantBytes);
        if (std::ranges::count(grid, 0U) == 0) {
            const Pipelines::Future &pipeline = pipelines_.get(shader);
            record(
                [=, this, &pipeline] {
                    record_dispatch(pipeline.get().get(), grid, &arguments, sizeof arguments);
                },
                pipeline.wait_for(std::chrono::seconds(0)) == std::future_status::ready);
        }
    }

    void barrier();          // between dispatches
    void transfer_barrier(); // between copies, dispatches and the host

    // Submits what it has once that holds enough multiplications, since drivers reset a small GPU
    // that is busy with one submission for too long.
    void count_work(uint64_t multiplications);

    // Notes the time at which all earlier commands have ended. After `wait`, `seconds` has each
    // since the first.
    void reserve_timestamps(uint32_t count);
    void timestamp();
    std::vector<double> seconds() const;

    // Until `wait`.
    void keep(std::shared_ptr<const void> object) { kept_.push_back(std::move(object)); }

    // Lets the device start on the commands so far. More may follow, and then `submit`.
    void flush(Timeline signalled = {});

    // Later commands wait for that point, also those of later flights.
    void await(Timeline point);

    void submit();
    void wait();

private:
    // From the first command whose pipeline is still compiling, all wait for `submit`. So the
    // pipelines of the others start to compile meanwhile.
    template <class Command>
    void record(Command command, bool is_ready = true) {
        if (is_ready && waiting_.empty()) {
            command();
        } else {
            waiting_.emplace_back(command);
        }
    }

    void record_dispatch(VkPipeline pipeline, const Grid &grid, const void *arguments,
                         uint32_t size);
    void reserve(Buffer &buffer, size_t bytes, Buffer::Place place) const;
    void begin_commands();
    void submit_commands(VkFence fence, Timeline signalled = {});
    void record_barrier(VkPipelineStageFlags stages, VkAccessFlags accesses);

    Gpu &gpu_;
    const VolkDeviceTable &api_;
    Pipelines &pipelines_;
    Owned<VkCommandPool> pool_;
    Owned<VkFence> fence_;
    Buffer uploads_;
    Buffer other_uploads_;
    Buffer downloads_;
    std::vector<std::shared_ptr<const void>> kept_;
    Timeline awaited_; // by the next submission

    std::vector<VkCommandBuffer> command_buffers_;
    size_t buffers_used_ = 0;
    VkCommandBuffer commands_ = VK_NULL_HANDLE;
    std::vector<std::function<void()>> waiting_;
    VkPipeline bound_ = VK_NULL_HANDLE;
    uint64_t work_ = 0;
    bool is_submitted_ = false;

    Owned<VkQueryPool> timestamps_;
    uint32_t timestamp_room_ = 0;
    uint32_t timestamp_count_ = 0;
};

} // namespace backplane::vulkan
