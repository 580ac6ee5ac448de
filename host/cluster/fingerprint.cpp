#include "fingerprint.hpp"

namespace backplane::cluster {
namespace {

// FNV-1a, since std::hash may differ between the builds of two machines.
void mix(uint64_t &hash, const auto &elements) {
    for (const std::byte byte : std::as_bytes(std::span(elements))) {
        hash = (hash ^ static_cast<uint8_t>(byte)) * 0x100000001b3;
    }
}

} // namespace

uint64_t fingerprint(const Model &model) {
    uint64_t hash = 0xcbf29ce484222325;
    for (const auto &[key, value] : model.metadata.entries()) {
        mix(hash, value.numbers);
    }
    std::vector<std::byte> row;
    for (const Tensor &tensor : model.tensors) {
        row.resize(bp_row_bytes(tensor.type, tensor.shape.front()));
        tensor.read(0, row);
        mix(hash, tensor.name);
        mix(hash, std::span(&tensor.type, 1));
        mix(hash, tensor.shape);
        mix(hash, row);
    }
    return hash;
}

} // namespace backplane::cluster
