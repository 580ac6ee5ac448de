#include "tensor_records.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "float_matrix.hpp"
#include "integer_matrix.hpp"
#include "stored_tensor.hpp"

namespace backplane {
namespace {

constexpr uint64_t max_extent = uint64_t{1} << 50;

Tensor plain_tensor(const Stored &stored) {
    const std::string &name = stored.record.key();
    std::vector<uint64_t> shape = stored.shape();

    // Towers have bounds that are single numbers, and convolutions over five dimensions.
    if (shape.empty() && (name.ends_with("_min") || name.ends_with("_max"))) {
        shape = {1};
    } else if (shape.size() == 5 && shape[3] == 3) { // the colours
        shape[3] *= shape[4];
        shape.pop_back();
    }
    constexpr bp_type i64 = 27; // GGUF's number, for EAGLE-3's list of tokens
    const bool lists_tokens = name == "d2t" && stored.dtype() == "I64";
    return stored.as_tensor(lists_tokens ? i64 : stored.float_type(), std::move(shape));
}

// Finds the tensors that belong to a quantized matrix, and remembers which it has handed out.
class Companions {
public:
    explicit Companions(const std::vector<Stored> &all) {
        for (const Stored &stored : all) {
            by_name_[stored.record.key()] = &stored;
        }
    }

    std::optional<Stored> find(const std::string &name) {
        const auto found = by_name_.find(name);
        if (found == by_name_.end()) {
            return std::nullopt;
        }
        taken_.insert(name);
        return *found->second;
    }

    Stored get(const std::string &name, const Stored &owner, std::string_view what) {
        if (std::optional<Stored> found = find(name)) {
            return *std::move(found);
        }
        throw FileError(owner.file->path(), "tensor {} lacks its {}; download the model again",
                        quoted_excerpt(owner.record.key()), what);
    }

    bool is_taken(const std::string &name) const { return taken_.contains(name); }

private:
    std::map<std::string, const Stored *> by_name_;
    std::set<std::string> taken_;
};

// Returns nothing unless `stored` holds floats of 4 or 8 bits that have scales. The tensors tell,
// since ModelOpt's older folders have no quantization_config.
std::optional<Tensor> scaled_float_tensor(const Stored &stored, Quantization quantization,
                                          Companions &others) {
    const std::string &key = stored.record.key();
    if (stored.dtype() == "F8_E4M3" && !key.ends_with("_scale")) {
        quantization.fp8_activations |=
            others.find(key.substr(0, key.rfind('.')) + ".input_scale").has_value();
        for (const char *ending : {"_scale_inv", "_scale"}) {
            if (const std::optional<Stored> scales = others.find(key + ending)) {
                return fp8_tensor(stored, *scales, quantization);
            }
        }
        if (quantization.scales_floats) {
            others.get(key + "_scale", stored, "scales");
        }
    }
    if (stored.dtype() != "U8") {
        return std::nullopt;
    }
    if (constexpr std::string_view ending = "_blocks"; key.ends_with(ending)) {
        const std::string name = key.substr(0, key.size() - ending.size());
        return mxfp4_tensor(name, stored, others.get(name + "_scales", stored, "scales"));
    }
    const bool is_compressed = key.ends_with(".weight_packed");
    const std::string name = is_compressed ? key.substr(0, key.rfind('_')) : key;
    const std::optional<Stored> scales = is_compressed
                                             ? others.get(name + "_scale", stored, "scales")
                                             : others.find(name + "_scale");
    if (scales && scales->dtype() == "F8_E4M3") {
        const std::string global = name + (is_compressed ? "_global_scale" : "_scale_2");
        return nvfp4_tensor(name, stored, *scales, others.get(global, stored, "global scale"),
                            is_compressed);
    }
    return is_compressed ? std::optional(mxfp4_tensor(name, stored, *scales)) : std::nullopt;
}

// Returns nothing unless `stored` holds the quants of a matrix.
std::optional<Tensor> quantized_tensor(const Stored &stored, const Quantization &quantization,
                                       Companions &others, BandCache &cache) {
    if (std::optional<Tensor> floats = scaled_float_tensor(stored, quantization, others)) {
        return floats;
    }
    const std::string &key = stored.record.key();
    const std::string layer = key.substr(0, key.rfind('.') + 1);
    const std::string role = key.substr(layer.size());
    IntegerMatrix matrix{
        .name = layer + "weight", .packing = quantization.packing, .quants = stored};
    if (matrix.packing == Quantization::compressed_tensors) {
        if (role != "weight_packed" && (role != "weight" || stored.dtype() != "I8")) {
            return std::nullopt;
        }
        matrix.scales = others.get(layer + "weight_scale", stored, "scales");
        matrix.zeros = others.find(layer + "weight_zero_point");
        matrix.column_groups = others.find(layer + "weight_g_idx");
        if (role == "weight_packed") {
            matrix.shape = others.get(layer + "weight_shape", stored, "shape");
        }
    } else if (matrix.packing != Quantization::none && role == "qweight") {
        matrix.scales = others.get(layer + "scales", stored, "scales");
        matrix.zeros = others.get(layer + "qzeros", stored, "zero points");
        matrix.column_groups = others.find(layer + "g_idx");
    } else {
        return std::nullopt;
    }
    return integer_tensor(matrix, cache);
}

// These say how to round activations and the cache, which is up to a backend.
bool is_for_activations(std::string_view name) {
    constexpr std::string_view endings[] = {".input_scale",      ".input_global_scale",
                                            ".input_scale_ub",   ".input_zero_point",
                                            ".activation_scale", ".output_scale",
                                            ".kv_scale",         ".k_scale",
                                            ".v_scale",          ".q_scale"};
    return std::ranges::any_of(endings, [&](auto ending) { return name.ends_with(ending); });
}

} // namespace

Extent extent_of(const JsonNode &record) {
    const std::vector<JsonNode> offsets = record["data_offsets"].members();
    if (offsets.size() != 2) {
        throw record["data_offsets"].must_be("a pair of offsets");
    }
    const uint64_t begin = offsets[0].integer(0, max_extent);
    return {begin, offsets[1].integer(begin, max_extent)};
}

std::vector<uint64_t> Stored::shape() const {
    std::vector<uint64_t> sides;
    for (const JsonNode &extent : record["shape"].members()) {
        sides.push_back(extent.integer(0, max_extent));
    }
    std::ranges::reverse(sides);
    return sides;
}

uint64_t Stored::start(uint64_t size) const {
    const auto [begin, end] = extent_of(record);
    if (end - begin != size) {
        throw record["data_offsets"].must_be(
            fmt::format("{} bytes apart, to hold its shape", size));
    }
    return data_start + begin;
}

bp_type Stored::float_type() const {
    constexpr std::pair<std::string_view, bp_type> types[] = {{"F32", BP_TYPE_F32},
                                                              {"F16", BP_TYPE_F16},
                                                              {"BF16", BP_TYPE_BF16},
                                                              {"F8_E4M3", BP_TYPE_F8_E4M3}};
    for (const auto &[name, type] : types) {
        if (dtype() == name) {
            return type;
        }
    }
    throw record["dtype"].unsupported("download the model as BF16, F16 or F32, or as GGUF");
}

Tensor Stored::as_tensor(bp_type type, std::vector<uint64_t> sides) const {
    Tensor tensor{.name = record.key(), .type = type, .shape = std::move(sides)};
    check_tensor_form(tensor, file->path());
    attach_tensor(tensor, file, start(tensor.byte_count()));
    return tensor;
}

std::vector<Tensor> describe_tensors(const std::vector<Stored> &all,
                                     const Quantization &quantization) {
    Companions others(all);
    const auto cache = std::make_shared<BandCache>();
    std::vector<std::optional<Tensor>> quantized;
    quantized.reserve(all.size());
    for (const Stored &stored : all) {
        quantized.push_back(quantized_tensor(stored, quantization, others, *cache));
    }

    std::vector<Tensor> tensors;
    for (size_t i = 0; i < all.size(); ++i) {
        const std::string &key = all[i].record.key();
        if (quantized[i]) {
            tensors.push_back(*std::move(quantized[i]));
        } else if (!others.is_taken(key) && !is_for_activations(key)) {
            tensors.push_back(plain_tensor(all[i]));
        }
    }
    return tensors;
}

} // namespace backplane
