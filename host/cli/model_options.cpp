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
#include "variables.hpp"
#include "words.hpp"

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

// Takes the place of a tensor's `read`, so each model carries its own count.
struct ModelOptions::CountedRead {
    void operator()(uint64_t offset, std::span<std::byte> destination) const {
        read(offset, destination);
        reads->add(tensor, destination.size());
    }

    decltype(Tensor::read) read;
    std::shared_ptr<Reads> reads;
    size_t tensor;
};

ModelOptions::ModelOptions(CommandLine &line, CommonOptions &common)
    : common_(common), folder_(line, common), metadata_(line), additions_(line, common) {
    line.positional(
        "[MODEL]", name_,
        "A path, a name that `list` shows, OWNER/REPO[:QUANT] or a URL on Hugging Face");
    line.option("-m,--model", "MODEL", path_,
                "A model file or folder, or the name of a model on this machine");
    add_hub_flags(line);
    line.flag("--no-mmap", no_mmap_, "Read the model instead of mapping it");
    line.flag("--mlock", mlock_, "Keep the model in memory, so that it is never paged out");
    line.add({"-lm,--load-mode", "MODE", "Both as one word: mmap, none, mlock or mmap+mlock",
              [this](const std::string &mode) {
                  if (std::ranges::count(split_list("mmap,none,dio,mlock,mmap+mlock", ','), mode) ==
                      0) {
                      throw UsageError("'" + mode + "' is not mmap, none, mlock or mmap+mlock");
                  }
                  // Only weights that are used in place can be locked, so those stay mapped.
                  no_mmap_ = mode == "none" || mode == "dio";
                  mlock_ = mode.ends_with("mlock");
              }});
    line.when_parsed([this, &line] { settle_model(line); });
}

void ModelOptions::add_hub_flags(CommandLine &line) {
    line.option("-hf,--hf-repo,-mu,--model-url", "OWNER/REPO[:QUANT]", repository_,
                "A model on Hugging Face, or its URL, downloaded once");
    line.option("-hff,--hf-file", "FILE", hub_file_, "The GGUF file to take of that repository");
    line.add({"-hft,--hf-token", "TOKEN", "The token for Hugging Face (default: HF_TOKEN)",
              [](const std::string &token) { set_variable("HF_TOKEN", token); }});
    line.add({"--offline", "", "Use only models that are on this machine",
              [](const std::string &) { forbid_downloads("--offline"); }});
}

// A model among the arguments goes before one that a variable names.
void ModelOptions::settle_model(CommandLine &line) {
    if (!name_.empty() && (line.has("-m") || line.has("-hf"))) {
        line.refuse_stray_word(name_);
    }
    if (!name_.empty() || (line.has("-hf") && !line.has("-m"))) {
        path_.clear();
    }
    if (!name_.empty() || (line.has("-m") && !line.has("-hf"))) {
        repository_.clear();
    }
    if (additions_.names_files() && !names_model()) {
        throw UsageError("--lora and --mmproj belong to one model; name that with -m or -hf");
    }
    if (line.has("--hf-file") && repository_.empty()) {
        throw UsageError("--hf-file names a file of a repository; name that with -hf OWNER/REPO");
    }
}

std::optional<std::string> ModelOptions::given_name() const {
    const std::string &name = path_.empty() ? name_ : path_;
    std::error_code ignored;
    return name.empty() || std::filesystem::exists(name, ignored) ? std::nullopt
                                                                  : std::optional(name);
}

std::filesystem::path ModelOptions::locate() const {
    return located_ = find_or_fetch();
}

std::filesystem::path ModelOptions::find_or_fetch() const {
    if (!names_model()) {
        throw UsageError("no model was given; name one with -m MODEL or -hf OWNER/REPO");
    }
    if (!path_.empty() && !repository_.empty()) {
        throw UsageError("-m and -hf each name a model; give only one of them");
    }
    if (!repository_.empty()) {
        const size_t quant = repository_.find(':', repository_.rfind('/'));
        return fetch_model(hub_file_.empty() ? repository_
                                             : repository_.substr(0, quant) + ':' + hub_file_);
    }
    return path_.empty() ? locate_model(name_, common_.settings)
                         : locate_local_model(path_, common_.settings);
}

Model ModelOptions::read(const std::filesystem::path &path) const {
    Model model = load_model(path, load_options());
    metadata_.apply(model.metadata);
    additions_.apply(model, path == located_, load_options());
    const auto reads = std::make_shared<Reads>(model);
    for (size_t index = 0; Tensor & tensor : model.tensors) {
        tensor.read = CountedRead{std::move(tensor.read), reads, index++};
    }
    return model;
}

Model ModelOptions::load() const {
    Model model = read(locate());
    log_info(model.summary());
    return model;
}

void ModelOptions::finish_loading(const Model &model, std::span<const WeightSource> used) const {
    const std::shared_ptr<Reads> &reads = model.tensors.front().read.target<CountedRead>()->reads;
    std::vector<std::span<const std::byte>> in_place = reads->finish(model);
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
