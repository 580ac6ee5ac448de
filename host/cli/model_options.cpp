#include "model_options.hpp"

#include <algorithm>
#include <chrono>
#include <mutex>
#include <optional>
#include <vector>

#include "log.hpp"
#include "memory_lock.hpp"
#include "progress_bar.hpp"
#include "pull.hpp"

namespace backplane {

// Follows the plugins as they read a model's weights, which they may do from several threads.
class ModelOptions::Reads {
public:
    explicit Reads(const Model &model) : bytes_read_(model.tensors.size()) {
        for (const Tensor &tensor : model.tensors) {
            total_ += tensor.byte_count();
        }
        bar_.emplace("loading " + model.path.filename().string());
    }

    void add(size_t tensor, uint64_t bytes) {
        constexpr std::chrono::milliseconds too_short_for_a_bar(500);
        const std::scoped_lock lock(mutex_);
        bytes_read_[tensor] += bytes;
        done_ += bytes;
        if (bar_ && std::chrono::steady_clock::now() - start_ > too_short_for_a_bar) {
            bar_->update(done_, total_);
        }
    }

    // Returns the weights that nobody has read whole, and that are therefore used in place.
    std::vector<std::span<const std::byte>> finish(const Model &model) {
        const std::scoped_lock lock(mutex_);
        bar_.reset();
        std::vector<std::span<const std::byte>> in_place;
        for (size_t index = 0; index < bytes_read_.size(); ++index) {
            if (const Tensor &tensor = model.tensors[index];
                tensor.mapping && bytes_read_[index] < tensor.byte_count()) {
                in_place.emplace_back(tensor.mapping, tensor.byte_count());
            }
        }
        return in_place;
    }

private:
    std::mutex mutex_;
    std::vector<uint64_t> bytes_read_; // by tensor
    uint64_t done_ = 0;
    uint64_t total_ = 0;
    std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
    std::optional<ProgressBar> bar_;
};

ModelOptions::ModelOptions(CommandLine &line) {
    line.option("-m,--model", "MODEL", path_, "A model file, or a Hugging Face folder");
    line.option("-hf,--hf-repo", "OWNER/REPO[:QUANT]", repository_,
                "A model on Hugging Face, downloaded once");
    line.flag("--no-mmap", no_mmap_, "Read the model instead of mapping it");
    line.flag("--mlock", mlock_, "Keep the model in memory, so that it is never paged out");
}

Model ModelOptions::load() const {
    if (path_.empty() && repository_.empty()) {
        throw UsageError("no model was given; name one with -m MODEL or -hf OWNER/REPO");
    }
    if (!path_.empty() && !repository_.empty()) {
        throw UsageError("-m and -hf each name a model; give only one of them");
    }
    Model model = load_model(path_.empty() ? fetch_model(repository_) : path_, load_options());
    log_info(model.summary());

    reads_ = std::make_shared<Reads>(model);
    for (size_t index = 0; Tensor & tensor : model.tensors) {
        tensor.read = [read = std::move(tensor.read), reads = reads_,
                       own = index++](uint64_t offset, std::span<std::byte> destination) {
            read(offset, destination);
            reads->add(own, destination.size());
        };
    }
    return model;
}

void ModelOptions::finish_loading(const Model &model, std::span<const WeightSource> used) const {
    std::vector<std::span<const std::byte>> in_place = reads_->finish(model);
    if (!mlock_) {
        return;
    }
    std::erase_if(in_place, [&](std::span<const std::byte> bytes) {
        return !used.empty() && std::ranges::count(used, bytes.data(), &WeightSource::mapping) == 0;
    });
    const std::optional<std::string> failure = [&] {
        ProgressBar bar("locking " + model.path.filename().string());
        return lock_in_memory(in_place,
                              [&](uint64_t done, uint64_t total) { bar.update(done, total); });
    }();
    if (failure) {
        log_warning("--mlock: " + *failure + "; going on without it");
    }
}

} // namespace backplane
