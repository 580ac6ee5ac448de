#include "quantizer.hpp"

#include <algorithm>
#include <atomic>
#include <future>
#include <mutex>

#include "backplane/decode.h"
#include "encode.hpp"
#include "file_error.hpp"
#include "gguf_writer.hpp"

namespace backplane {
namespace {

// general.file_type has a numbering of its own.
uint32_t file_type_of(bp_type type) {
    switch (type) {
    case BP_TYPE_F16:
        return 1;
    case BP_TYPE_Q4_0:
        return 2;
    case BP_TYPE_Q8_0:
        return 7;
    default:
        throw std::invalid_argument("a model can be written as F16, Q8_0 or Q4_0");
    }
}

bp_type choose_type(const Tensor &tensor, bool is_output, const QuantizeOptions &options) {
    // These are added to activations or scale them, and are a tiny share of a model.
    if (tensor.element_count() == tensor.shape[0] || tensor.name == "position_embd.weight") {
        return BP_TYPE_F32;
    }
    if (tensor.shape[0] % bp_traits(options.type).block_length != 0) {
        return BP_TYPE_F16;
    }
    // Errors in the output matrix go straight into the logits, and cost the most.
    return is_output && options.type == BP_TYPE_Q4_0 && !options.pure ? bp_type{BP_TYPE_Q8_0}
                                                                      : options.type;
}

std::vector<Tensor> plan_tensors(const Model &model, const QuantizeOptions &options) {
    const std::string_view output =
        model.find_tensor("output.weight") ? "output.weight" : "token_embd.weight";
    std::vector<Tensor> planned;
    for (const Tensor &tensor : model.tensors) {
        planned.push_back({.name = tensor.name,
                           .type = choose_type(tensor, tensor.name == output, options),
                           .shape = tensor.shape});
    }
    return planned;
}

// Whole rows of one tensor, counted in weights.
struct Run {
    size_t tensor;
    uint64_t first;
    uint64_t count;
};

std::vector<Run> plan_runs(const std::vector<Tensor> &tensors) {
    constexpr uint64_t weights_per_run = 1 << 18;
    std::vector<Run> runs;
    for (size_t index = 0; index < tensors.size(); ++index) {
        const uint64_t row = tensors[index].shape[0];
        const uint64_t step = std::max(weights_per_run / row, uint64_t{1}) * row;
        const uint64_t total = tensors[index].element_count();
        for (uint64_t first = 0; first < total; first += step) {
            runs.push_back({index, first, std::min(step, total - first)});
        }
    }
    return runs;
}

// One thread's buffers.
class RunConverter {
public:
    std::span<const std::byte> convert(const Model &model, const Run &run, bp_type type) {
        const Tensor &source = model.tensors[run.tensor];
        stored_.resize(bp_row_bytes(source.type, run.count));
        source.read(bp_row_bytes(source.type, run.first), stored_);
        if (source.type == type) {
            return stored_;
        }
        values_.resize(run.count);
        bp_decode(source.type, stored_.data(), run.count, values_.data());
        encoded_.resize(bp_row_bytes(type, run.count));
        if (!encode(type, values_, encoded_.data())) {
            throw FileError(model.path,
                            "tensor {} holds a weight that is not a number, or too large for {}; "
                            "the model is probably damaged",
                            quoted_excerpt(source.name), bp_traits(type).name);
        }
        return encoded_;
    }

private:
    std::vector<std::byte> stored_;
    std::vector<float> values_;
    std::vector<std::byte> encoded_;
};

// Calls `work` for each index below `count`, until a call throws.
void share_among_threads(size_t count, unsigned threads,
                         const std::function<void(size_t, RunConverter &)> &work) {
    std::atomic<size_t> next = 0;
    const auto take_work = [&] {
        RunConverter converter;
        try {
            for (size_t index = next++; index < count; index = next++) {
                work(index, converter);
            }
        } catch (...) {
            next = count;
            throw;
        }
    };
    std::vector<std::future<void>> others;
    for (size_t thread = 1; thread < std::min<size_t>(threads, count); ++thread) {
        others.push_back(std::async(std::launch::async, take_work));
    }
    take_work();
    for (auto &other : others) {
        other.get();
    }
}

} // namespace

void quantize(const Model &model, const std::filesystem::path &output,
              const QuantizeOptions &options) {
    if (std::filesystem::exists(output) && std::filesystem::equivalent(model.path, output)) {
        throw FileError(output, "this is the input, which would be lost; name another output");
    }
    constexpr uint32_t block_layouts_version = 2;
    Metadata metadata = model.metadata;
    metadata.set("general.file_type", file_type_of(options.type));
    metadata.set("general.quantization_version", block_layouts_version);

    const std::vector<Tensor> tensors = plan_tensors(model, options);
    const std::vector<Run> runs = plan_runs(tensors);
    uint64_t total = 0;
    for (const Run &run : runs) {
        total += run.count;
    }

    GgufWriter writer(output, metadata, tensors);
    std::mutex progress_mutex;
    uint64_t done = 0;
    share_among_threads(runs.size(), options.threads, [&](size_t index, RunConverter &converter) {
        const Run &run = runs[index];
        const bp_type type = tensors[run.tensor].type;
        writer.write(run.tensor, bp_row_bytes(type, run.first),
                     converter.convert(model, run, type));
        if (options.progress) {
            const std::scoped_lock lock(progress_mutex);
            done += run.count;
            options.progress(done, total);
        }
    });
    writer.commit();
}

} // namespace backplane
