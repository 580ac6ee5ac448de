// Some matrices were quantized in a basis that a Hadamard transform rotated, which spreads their
// outliers. The keys prism.hadamard.* of the file name them. Their inputs need the same rotation,
// and the rows of such a table need its inverse.
#pragma once

#include <map>
#include <set>

#include "metadata.hpp"

namespace backplane {

// Throws std::invalid_argument, with the end of a sentence about the model.
class Rotations {
public:
    explicit Rotations(const Metadata &metadata);

    // Returns whether a weight is such a matrix, or a range of its rows.
    bool has(std::string_view weight_name) const;

    uint32_t size() const { return size_; }
    bool has_signs() const { return !signs_.empty(); }

    // Returns the signs for a row of `width` elements, which is runs of `columns`.
    std::vector<float> signs(uint32_t columns, uint32_t width) const;

private:
    void read_signs(const Metadata &metadata);

    std::set<std::string, std::less<>> names_;
    uint32_t size_ = 0;
    std::map<uint32_t, std::vector<float>> signs_; // by the columns of a matrix
};

} // namespace backplane
