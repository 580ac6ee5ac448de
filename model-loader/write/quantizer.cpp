#include "quantizer.hpp"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <future>
#include <mutex>

#include "backplane/decode.h"
#include "encode.hpp"
#include "file_error.hpp"
#include "gguf_writer.hpp"
#include "recipes.hpp"
#include "scaled_blocks.hpp"

namespace backplane {
namespace {

namespace fs = std::filesystem;

// Of a folder, all but its GGUF files count, since those are what people write there.
bool is_input(const Model &model, const fs::path &output) {
    if (!fs::exists(output)) {
        return false;
    }
    std::vector<fs::path> inputs = model.files;
    if (fs::is_directory(model.path)) {
        for (const fs::path &entry : fs::directory_iterator(model.path)) {
            if (entry.extension() != ".gguf" && fs::exists(entry)) {
                inputs.push_back(entry);
            }
        }
    }
    return std::ranges::any_of(inputs,
                               [&](const fs::path &input) { return equivalent(input, output); });
}

// Blocks have their scales in f16, which makes zeros of a tensor whose weights are all tiny. An
// ordinary tensor is told by its first row.
bool is_too_small_for(const Tensor &tensor, bp_type type) {
    if (type == tensor.type || type == BP_TYPE_F32 || type == BP_TYPE_BF16) {
        return false;
    }
    const float enough = type == BP_TYPE_F16 ? 0x1p-14f : 0x1p-9f;
    std::vector<float> row(tensor.shape[0]);
    std::vector<std::byte> stored(bp_row_bytes(tensor.type, row.size()));
    bool has_weights = false;
    for (uint64_t offset = 0; offset < tensor.byte_count(); offset += stored.size()) {
        tensor.read(offset, stored);
        bp_decode(tensor.type, stored.data(), row.size(), row.data());
        for (const float weight : row) {
            if (std::abs(weight) >= enough) {
                return false;
            }
            has_weights |= weight != 0;
        }
    }
    return has_weights;
}

// Returns the model in types that GGUF defines, with exactly the same weights.
Model in_gguf_types(Model model) {
    for (Tensor &tensor : model.tensors) {
        if (tensor.type == BP_TYPE_INT4_128 || tensor.type == BP_TYPE_INT4_32) {
            tensor = int4_as_gguf_type(std::move(tensor));
        } else if (tensor.type >= BP_FIRST_OWN_TYPE) {
            throw FileError(
                model.path,
                "tensor {} has scales that no type of GGUF holds, so it cannot be copied; "
                "run the model as it is, or name a type such as Q8_0",
                quoted_excerpt(tensor.name));
        }
    }
    return model;
}

std::vector<Tensor> plan_tensors(const Model &model, const QuantizeOptions &options) {
    std::vector<Tensor> planned = model.tensors;
    if (options.type) {
        const TypeChooser chooser(model, *options.type, options.pure, options.is_small);
        for (Tensor &tensor : planned) {
            const bp_type chosen = chooser.choose(tensor);
            tensor.type = is_too_small_for(tensor, chosen) ? bp_type{BP_TYPE_BF16} : chosen;
        }
    }
    return planned;
}

// A run is whole rows of one tensor, counted in weights.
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

// Holds one thread's buffers.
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

void quantize(const Model &model, const fs::path &output, const QuantizeOptions &options) {
    if (is_input(model, output)) {
        throw FileError(
            output, "this is the input or a part of it, which would be lost; name another output");
    }
    const auto is_own = [](const Tensor &tensor) { return tensor.type >= BP_FIRST_OWN_TYPE; };
    if (!options.type && !options.keeps_own_types && std::ranges::any_of(model.tensors, is_own)) {
        quantize(in_gguf_types(model), output, options);
        return;
    }
    constexpr uint32_t block_layouts_version = 2;
    Metadata metadata = model.metadata;
    if (options.type) {
        metadata.set("general.file_type", recipe_of(*options.type, options.is_small).file_type);
    }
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
